"""Rules for each example's factor, other than min(1, C/‖g‖). The clipped sum caps any factor at C/‖g‖."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dp import messages
from lightning_dp._compat.torch_internals import versions
from lightning_dp.engine.seeding import seeded
from lightning_dp.errors import PrivacyError

#: Takes gradient norms and the clip norm, both as tensors, and returns a factor for each norm.
RuleFunction = Callable[[Tensor, Tensor], Tensor]

_REMEDY = (
    "Compute each factor from its norm and the clip norm with torch operations alone. Use `torch.where` in place of "
    "`if`, and keep no state."
)


@dataclass(frozen=True)
class SmoothRule:
    """C/(‖g‖ + γ): automatic clipping (Bu et al., arXiv 2206.07136)."""

    stability: float

    def __call__(self, norms: Tensor, clip_norm: Tensor) -> Tensor:
        return clip_norm / (norms + self.stability)


def isolated(function: RuleFunction, like: Tensor) -> RuleFunction:
    """The same rule, made unable to mix examples, remember them or show them to anyone.

    The function runs on made-up norms only, and its torch operations are recorded. Training replays that recording
    under vmap, on one norm at a time. `like` gives the device and the precision.
    """
    if type(function) is SmoothRule:
        return function
    from torch.fx.experimental.proxy_tensor import make_fx  # It takes a second to import.

    def factors_of(norms: Tensor, clip_norm: Tensor) -> Tensor:
        return torch.zeros_like(norms) + function(norms.clone(), clip_norm.clone())

    def replayed(norms: Tensor, clip_norm: Tensor) -> Tensor:
        each = norms.reshape(-1, 1), clip_norm.expand_as(norms).flatten()
        factors = torch.vmap(graph, randomness="different")(*(part.to(like.dtype) for part in each))
        return factors.detach().view(norms.shape).to(norms.dtype)

    def on_each(rule: RuleFunction) -> Tensor:
        with seeded(0, like.device):
            return torch.cat([rule(norm, clip_norm) for norm in norms[:, None]])

    norms, clip_norm = like.new_tensor([0.01, 0.3, 0.6, 1.0, 2.5, 40.0]), like.new_tensor(0.7)
    try:
        with seeded(0, like.device):
            graph = make_fx(factors_of)(norms[:1], clip_norm)
            constants = list(graph.buffers())
            before = versions(constants)
            is_faithful = torch.allclose(on_each(replayed), on_each(factors_of), equal_nan=True)
            draws = any(
                torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes
            )
            mixes = not draws and not torch.allclose(factors_of(norms, clip_norm), on_each(replayed), equal_nan=True)
    except Exception as error:
        raise PrivacyError(f"The clipping rule cannot be recorded ({error}). {_REMEDY}") from error
    if not is_faithful or versions(constants) != before:
        raise PrivacyError(f"The clipping rule keeps state, or computes outside torch. {_REMEDY}")
    if mixes:
        messages.warn("The clipping rule looks at other examples' norms, but it is given each example's norm alone.")
    return replayed
