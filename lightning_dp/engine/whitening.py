"""Whitens each example's gradient on the side of its layer's input, before it is measured and clipped.

A layer's gradient is Σₜ gₜaₜᵀ. Each a, with a 1 for the bias, becomes Pa, where P is about (A + λ)^(-1/2) and A is the
second moment of such inputs (DP-KFC, Molina Van den Bosch et al., ICML 2026). The form stays, so norms stay cheap.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_dp.engine.arithmetic import precise, precise_dtype, product
from lightning_dp.engine.forms import Dense, Factors, Form, Members, Outer
from lightning_dp.engine.rounding import Norms
from lightning_dp.engine.rules.convolution import Patches, as_weight


class LayerWhitening:
    """P = `scale`·I + `directions`·`changes`. It treats all but a few directions alike, so wide layers cost little.

    A convolution's columns are in the order (*kernel, channel). The tensors are updated in place, for a replay to read.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, rank: int) -> None:
        self.weight, self.bias, self.columns = weight, bias, weight[0].numel()
        width, like = self.columns + (bias is not None), {"dtype": precise_dtype(weight.dtype), "device": weight.device}
        self.directions = torch.zeros(width, min(rank, width), **like)  # type: ignore[call-overload]
        self.changes = self.directions.T.contiguous()
        self.scale = self.directions.new_ones(())

    def fit(self, inputs: Tensor, damping: float) -> None:
        """To these rows. λ is `damping` times A's mean eigenvalue, and P is 1 along a direction with that mean."""
        rows = inputs.to(self.scale)
        rows = rows if self.bias is None else torch.cat([rows, rows.new_ones(len(rows), 1)], dim=1)
        (width, rank), squares = self.directions.shape, rows.square().sum()
        if not 0 < squares < torch.inf:
            return
        probes = min(rank + 8, *rows.shape)
        passes = 2 if probes < min(rows.shape) else 0  # Probes that span the rows need no sharpening.
        _, singular, vectors = torch.svd_lowrank(rows * (width / squares).sqrt(), probes, passes)
        found = min(rank, len(singular))
        values, vectors = singular[:found].square(), vectors[:, :found]
        rest = ((width - values.sum()) / (width - found)).clamp(min=0) if found < width else values[-1]
        self.directions.zero_()[:, :found] = vectors
        self.scale.copy_((rest + damping).rsqrt())
        self.changes.zero_()[:found] = (vectors * ((values + damping).rsqrt() - self.scale)).T

    def apply(self, weight: Form | None, bias: Form | None, are_paired: bool) -> dict[Tensor, Form]:
        """`are_paired` says that the same operations used the weight and the bias, so that its input is that 1."""
        if isinstance(weight, Patches | Outer) and are_paired:
            outer = weight.as_outer() if isinstance(weight, Patches) else weight
            inputs, ones = self._whitened(outer.right.flatten(0, 1), None)
            factored = Outer(outer.left, inputs.view(outer.right.shape))
            forms: dict[Tensor, Form] = {
                self.weight: factored if weight is outer else _Kernel(factored, self.weight.shape)
            }
            if self.bias is not None:
                shares = precise(outer.left) * ones.view(len(outer.left), -1, 1)
                forms[self.bias] = Dense(shares[:, 0] if shares.shape[1] == 1 else shares.sum(1))
            return forms
        of_bias = None if bias is None else precise(bias.written_out())
        if weight is None:
            assert of_bias is not None
            weight = Dense(of_bias.new_zeros(len(of_bias), *self.weight.shape))
        values = precise(weight.written_out()).movedim(2, -1)
        size, rows = values.shape[:2]
        column = values.new_zeros(()) if of_bias is None else of_bias.reshape(-1, 1)
        inputs, ones = self._whitened(values.reshape(size * rows, -1), column)
        forms = {self.weight: Dense(as_weight(inputs.view(size, rows, -1), self.weight.shape))}
        return forms if self.bias is None else forms | {self.bias: Dense(ones.view(size, rows))}

    def _whitened(self, rows: Tensor, last: Tensor | None) -> tuple[Tensor, Tensor]:
        """[`rows`, `last`]·P, in the same two parts. By default the last column is 1."""
        directions, changes = self.directions.to(rows.dtype), self.changes.to(rows.dtype)
        along = product(rows, directions[: self.columns])
        if self.bias is not None:
            along += directions[-1] if last is None else last * directions[-1]
        whitened = product(along, changes[:, : self.columns]).addcmul_(rows, self.scale)
        if self.bias is None:
            return whitened, self.scale
        return whitened, (along @ changes[:, -1:]).add_(self.scale if last is None else self.scale * last)


def whitened(
    layers: list[LayerWhitening], forms: dict[Tensor, Form], uses: Mapping[Tensor, Set[object]]
) -> dict[Tensor, Form]:
    """`uses` has the operations of the pass that used each parameter."""
    with torch.no_grad(), torch.autocast(layers[0].scale.device.type, enabled=False):
        for layer in layers:
            weight, bias = forms.get(layer.weight), None if layer.bias is None else forms.get(layer.bias)
            if weight is not None or bias is not None:
                are_paired = layer.bias is None or uses.get(layer.weight) == uses.get(layer.bias)
                forms |= layer.apply(weight, bias, are_paired)
    return forms


def whitened_example(layers: list[LayerWhitening], gradient: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    forms = whitened(layers, {parameter: Dense(part.to_dense()[None]) for parameter, part in gradient.items()}, {})
    return {parameter: form.written_out()[0] for parameter, form in forms.items()}


@dataclass
class _Kernel(Form):
    """A convolution's gradient, held as that of a matrix whose columns are in the order (*kernel, channel)."""

    matrix: Form
    shape: torch.Size

    def norms(self) -> Norms:
        return self.matrix.norms()

    def add_to(self, total: Tensor, factors: Factors) -> None:
        self.matrix.add_to(matrix := total.new_zeros(total.shape).flatten(1), factors)
        total += as_weight(matrix, self.shape)

    def select(self, rows: Tensor | slice) -> Form:
        return replace(self, matrix=self.matrix.select(rows))

    def pooled(self, members: Members) -> Form:
        return replace(self, matrix=self.matrix.pooled(members))

    def written_out(self) -> Tensor:
        return as_weight(self.matrix.written_out(), self.shape)
