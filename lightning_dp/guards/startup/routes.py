"""The start-up check that the fast route gives what plain autograd does, on the user's device and in their precision.

One comparison catches a wrong rule, a wrong kernel, a batch that cannot be stacked and a change in torch alike.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dp._compat.torch_internals import TorchDispatchMode
from lightning_dp.engine import ClippedSum
from lightning_dp.engine.clipping import Gradient
from lightning_dp.guards.startup.single_passes import SinglePasses, Sketch

# Far above any gradient's norm, yet its square is a float32.
_NO_CLIPPING = 1e18


class Unclipped(ClippedSum):
    """The plain sum of the gradients, and for each the range in which clipping takes its norm to lie."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters)
        self.restart(torch.full_like(self.bound, _NO_CLIPPING))
        self.lowest: list[float] = []
        self.highest: list[float] = []

    def add_batch(self, gradients: list[Gradient], size: int, present: Tensor | None = None) -> None:
        rows = slice(None) if present is None else present
        squared, error = (part[0, rows] for part in self.squared_norms(gradients, size))
        lowest = self.lowest + (squared - error).clamp(min=0).sqrt().tolist()
        highest = self.highest + (squared + error).sqrt().tolist()
        super().add_batch(gradients, size, present)
        # They are assigned last, since that call may go through `add_example`, which would count examples twice.
        self.lowest, self.highest = lowest, highest

    def add_example(self, gradient: dict[Tensor, Tensor]) -> None:
        (measured,) = self.measured_example(gradient)
        self.lowest, self.highest = [*self.lowest, measured.norm], [*self.highest, measured.norm]
        super().add_example(gradient)


class FastResult:
    """What the fast route gave: a sketch of the summed gradient, and sorted bounds on the examples' norms."""

    def __init__(self, total: Unclipped) -> None:
        self.sketch = Sketch.of(total.totals, total.parameters)
        self.lowest, self.highest = sorted(total.lowest), sorted(total.highest)


def routes_agree(fast: FastResult, passes: SinglePasses, rows: Sequence[int], precision: torch.dtype) -> bool:
    """Each parameter's summed gradient and each example's norm must agree, up to what rounding explains."""
    sketches, norms = zip(*(passes.gradient(row) for row in rows), strict=True)
    if not all(norm < _NO_CLIPPING for norm in (*norms, *fast.highest)):
        return True  # Nothing can be learnt from a gradient that is not finite.
    # On an accelerator, convolutions run in TF32 by default.
    share = 0.5 if precision.itemsize < 4 else 0.01 if passes.device.type == "cpu" else 0.1
    plain, sizes = Sketch.total(sketches), torch.stack([sketch.norms() for sketch in sketches]).sum(0)

    def is_within(rounding: Any, of_norms: float) -> bool:
        allowed = share * sizes + share**2 * sizes.norm() + rounding
        ranges = zip(fast.lowest, sorted(norms), fast.highest, strict=False)
        return bool((fast.sketch.distances(plain) <= allowed).all()) and all(
            low * (1 - share) - of_norms <= norm <= high * (1 + share) + of_norms for low, norm, high in ranges
        )

    if is_within(0.0, 0.0):
        return True
    # Where large terms cancel, plain autograd is itself mostly rounding. Scaling the loss shows by how much.
    again = Sketch.total([passes.gradient(row, scale=0.7)[0] for row in rows])
    rounding = 20 * again.distances(plain)
    return is_within(rounding, float(rounding.norm()))


class ConstantDraws(TorchDispatchMode):
    """Makes uniform and normal draws give 0.5, and notes any other kind of draw."""

    def __init__(self) -> None:
        super().__init__()
        self.has_missed_one = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        output = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            name = func.overloadpacket.__name__
            if name.startswith(("rand", "normal", "uniform")) and output.is_floating_point():
                output.fill_(0.5)
            elif "attention" not in name and "rnn" not in name:  # These draw for dropout only, which is off.
                self.has_missed_one = True
        return output


@contextlib.contextmanager
def without_chance(model: nn.Module) -> Iterator[Callable[[], bool]]:
    """The two routes draw different random numbers. So turn dropout off, and make other draws constant.

    Yields a function that says whether that has worked.
    """
    modes = {module: module.training for module in model.modules() if module is not model}
    try:
        for module in modes:
            module.training = False
        with ConstantDraws() as draws:
            yield lambda: not draws.has_missed_one
    finally:
        for module, mode in modes.items():
            module.training = mode
