"""Adam, corrected for the privacy noise (Tang et al., arXiv 2312.14334). It reads only what has been released."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lightning_dp.engine.arithmetic import precise_dtype
from lightning_dp.errors import PrivacyError, require_choice, require_number, suggests_arguments


class DPAdam(Optimizer):
    """Divides each step by the size of the gradient itself, where Adam would divide by that of the noise.

    A private strategy tells it each step's noise, so it follows σ and C as they change. Without one it is Adam.
    It reads only noised gradients and public settings, so it costs no ε.

    Args:
        params: As for `torch.optim.Adam`.
        lr: Steps on noise alone are up to about six times Adam's, so start from a half or a third of Adam's rate.
        betas: As for Adam.
        eps: As for Adam.
        weight_decay: As for Adam.
        decoupled_weight_decay: True makes it AdamW.
        floor: The least that a corrected second moment counts as, which is the paper's γ′. By default it is the
            standard error that the noise leaves in that moment, since less than that cannot be told from zero.

    Example:
        ```python
        def configure_optimizers(self):
            return DPAdam(self.parameters(), lr=5e-4)
        ```
    """

    #: For the coming step: the noise's standard deviation in each gradient, and that gradient's norm at the time.
    _observed: Mapping[Tensor, tuple[Tensor, Tensor]] = {}

    @suggests_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        floor: float | None = None,
    ) -> None:
        if len(betas) != 2:
            raise PrivacyError(f"`betas` must be two numbers, but is {betas!r}.")
        require_choice("decoupled_weight_decay", decoupled_weight_decay, (False, True))
        defaults = {
            "lr": require_number("lr", lr, at_least=0),
            "betas": tuple(require_number("betas", beta, at_least=0, below=1) for beta in betas),
            "eps": require_number("eps", eps, at_least=0),
            "weight_decay": require_number("weight_decay", weight_decay, at_least=0),
            "decoupled_weight_decay": decoupled_weight_decay,
            "floor": None if floor is None else require_number("floor", floor, above=0),
        }
        super().__init__(params, defaults)

    def observe_noise(self, noise: Mapping[Tensor, Tensor]) -> None:
        """Take the standard deviation of the noise that each parameter's `.grad` holds now. It counts for one step."""
        self._observed = {p: (std, _norm(p.grad)) for p, std in noise.items() if p.grad is not None}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        self._observed = {}
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if gradient.is_sparse or gradient.is_complex():
            raise PrivacyError("`DPAdam` takes dense, real gradients. Build embeddings with `sparse=False`.")
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        step, first, second, noise = self._advanced_state(parameter)
        is_noisy = parameter in self._observed
        # Averaged as the squared gradients are, so that a changing σ or C is taken out with the weight it went in with.
        noise.lerp_(self._variance(parameter, gradient).to(noise) if is_noisy else torch.zeros_like(noise), 1 - beta2)

        gradient = gradient.to(first.dtype)
        if decay and group["decoupled_weight_decay"]:
            parameter.mul_(1 - group["lr"] * decay)
        elif decay:
            gradient = gradient.add(parameter, alpha=decay)
        first.lerp_(gradient, 1 - beta1)
        second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)

        filled = 1 - beta2**step
        if is_noisy and group.get("floor"):
            least = torch.full_like(noise, group["floor"] * filled)
        else:  # a squared normal has variance 2, and the average's squared weights add up to the rest
            least = noise * math.sqrt(2 * (1 - beta2) / (1 + beta2) * (2 - filled) / filled)
        size = (second - noise).clamp_(min=least).sqrt_().add_(group["eps"] * math.sqrt(filled))
        parameter.addcdiv_(first, size, value=-group["lr"] * math.sqrt(filled) / (1 - beta1**step))

    def _variance(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Gradient clipping comes after the noise, and scales it down with the rest."""
        std, norm = self._observed[parameter]
        return (std * (_norm(gradient) / norm).nan_to_num(1.0)).square()

    def _advanced_state(self, parameter: Tensor) -> tuple[int, Tensor, Tensor, Tensor]:
        """Under Adam's names, so that its checkpoints resume. In at least fp32: the correction is a difference."""
        state, dtype = self.state[parameter], precise_dtype(parameter.dtype)
        state["step"] = int(state.get("step", 0)) + 1
        for name, shape in (("exp_avg", parameter.shape), ("exp_avg_sq", parameter.shape), ("noise_variance", ())):
            state[name] = state[name].to(dtype) if name in state else parameter.new_zeros(shape, dtype=dtype)
        return state["step"], state["exp_avg"], state["exp_avg_sq"], state["noise_variance"]


def _norm(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient, dtype=precise_dtype(gradient.dtype))
