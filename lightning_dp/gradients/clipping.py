"""The clipped sum. Adding or removing one example moves it by at most `sensitivity`."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dp.gradients.arithmetic import ieee_float32, precise, precise_dtype, squared_norms
from lightning_dp.gradients.forms import Dense, Factors, Form, Norms
from lightning_dp.gradients.torch_internals import add_each, storage_users

#: A computed squared norm may fall short by this share of itself, or of C² if that is more.
TOLERANCE = 1e-4
#: The rounding error of a sum that can cancel, in machine epsilons times the size of its terms.
_ROUNDING = 8
_ALIGNMENT = 16
_SHORT = 1 << 19


class Gradient(NamedTuple):
    """One parameter's gradient for every example of a batch."""

    parameter: Tensor
    form: Form
    #: None for a short vector. A model has many, so they are joined and handled in a few operations.
    norms: Norms | None

    @classmethod
    def measured(cls, parameter: Tensor, form: Form) -> "Gradient":
        if isinstance(form, Dense) and parameter.dim() == 1 and form.values.numel() <= _SHORT:
            return cls(parameter, form, None)
        with ieee_float32():
            return cls(parameter, form, form.norms())


class ClippedSum:
    """Σᵢ gᵢ·min(1, C/‖gᵢ‖) in one flat buffer of at least float32. A non-finite gᵢ counts as zero.

    The buffer's last entry is Σᵢ([‖gᵢ‖ ≤ C] − ½), for adaptive clipping. Both are raw: only a release may read them.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._dtype = max((precise_dtype(p.dtype) for p in parameters), key=lambda dtype: dtype.itemsize)
        self.bound = torch.ones((), dtype=self._dtype, device=parameters[0].device)
        self._allocate()

    def _allocate(self) -> None:
        sizes = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in self.parameters]
        self.flat = torch.empty(sum(sizes) + 1, dtype=self._dtype, device=self.bound.device)
        self.centred_count = self.flat[-1]
        self.totals = {
            p: part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for p, part in zip(self.parameters, self.flat[:-1].split(sizes), strict=True)
        }
        self._own_users = storage_users(self.flat)

    @property
    def can_look(self) -> bool:
        """Whether Python can read a value without waiting for a device."""
        return self.flat.is_cpu

    @property
    def sensitivity(self) -> Tensor:
        return self.bound * (1 + TOLERANCE)

    def restart(self, bound: Tensor) -> None:
        """Empty the sum. Memory is reused, unless someone still holds last step's gradient."""
        if storage_users(self.flat) > self._own_users:
            self._allocate()
        self.flat.zero_()
        self.bound.copy_(bound)

    def add_batch(self, gradients: list[Gradient], size: int, present: Tensor | None = None) -> None:
        """Clip and add `size` examples, or those of them that are `present`. Empties `gradients` to free memory."""
        squared, error = self._total_norms(gradients, size)
        error = (error - TOLERANCE * torch.maximum(squared, self.bound.square())).clamp_(min=0)
        upper = (squared + error).sqrt_()
        finite = upper.isfinite()
        if self.can_look:
            # Looking at the norms is free here, so doubtful examples are written out and clipped exactly.
            trusted = finite & (error == 0)
            if present is not None or not trusted.all():
                present = torch.ones_like(trusted) if present is None else present
                for row in (present & ~trusted).nonzero().flatten().tolist():
                    self.add_example(
                        {g.parameter: g.form.select(slice(row, row + 1)).written_out()[0] for g in gradients}
                    )
                rows = (present & trusted).nonzero().flatten()
                gradients[:] = [g._replace(form=g.form.select(rows)) for g in gradients if len(rows)]
                upper = upper[rows]
            factors, present = Factors((self.bound / upper).clamp_(max=1), all_finite=True), None
        else:
            # On an accelerator it would stall the queue, so they are clipped by the upper bound.
            kept = finite if present is None else finite & present
            factors = Factors((self.bound / upper).clamp_(max=1).where(kept, 0), all_finite=False)
            upper = upper.where(finite, 0)
        centred = (upper <= self.bound).to(self._dtype) - 0.5
        self.centred_count += (centred if present is None else centred * present).sum()
        with ieee_float32():
            if totals := [self.totals[g.parameter] for g in gradients if g.norms is None]:
                joined = self.flat.new_zeros(sum(map(Tensor.numel, totals)))
                _short_vectors(gradients).add_to(joined, factors)
                add_each(totals, joined.split(list(map(Tensor.numel, totals))))
            while gradients:
                parameter, form, norms = gradients.pop()
                if norms is not None:
                    form.add_to(self.totals[parameter], factors)

    def add_example(self, gradient: dict[Tensor, Tensor]) -> None:
        """Clip and add one example whose gradient is written out."""
        parts = {p: (g.to_dense() if g.is_sparse else g) for p, g in gradient.items() if g.numel()}
        scale, norm = 1.0, _norm(list(parts.values()))
        if norm == float("inf"):  # perhaps only the squares overflowed
            scale = max(float(g.abs().max()) for g in parts.values())
            parts = {p: precise(g) / scale for p, g in parts.items()}
            norm = _norm(list(parts.values()))
        if not norm < float("inf"):
            parts, scale, norm = {}, 1.0, 0.0
        bound = float(self.bound)
        self.centred_count += (norm * scale <= bound) - 0.5
        for parameter, part in parts.items():
            self.totals[parameter].add_(part, alpha=scale if norm * scale <= bound else bound / norm)

    def _total_norms(self, gradients: list[Gradient], size: int) -> tuple[Tensor, Tensor]:
        """Each example's squared norm over all parameters, and how far rounding may have lowered it."""
        zero = self.flat.new_zeros(size)
        norms = [g.norms for g in gradients if g.norms is not None]
        norms += [_short_vectors(gradients).norms()] if len(norms) < len(gradients) else []
        squared = torch.stack([zero, *(part.squared for part in norms)]).sum(0).clamp_(min=0)
        terms = [part.terms for part in norms if part.terms is not None]
        if not terms:
            return squared, zero
        return squared, torch.stack(terms).sum(0) * (_ROUNDING * max(torch.finfo(t.dtype).eps for t in terms))


def _short_vectors(gradients: list[Gradient]) -> Dense:
    return Dense(torch.cat([g.form.written_out() for g in gradients if g.norms is None], dim=1))


def _norm(parts: list[Tensor]) -> float:
    return float(sum(squared_norms(part.reshape(1, -1)) for part in parts)) ** 0.5
