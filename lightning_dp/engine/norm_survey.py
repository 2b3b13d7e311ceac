"""Collects each example's gradient norm. Only a release may read them."""

import torch
from torch import Tensor

from lightning_dp.engine.clipping import Gradient, GroupNorms


class NormSurvey(GroupNorms):
    """A `Sink` that keeps the norms and drops the gradients."""

    def __init__(self, parameters: list[Tensor], groups: list[int]) -> None:
        super().__init__(parameters, groups)
        self._norms = [torch.zeros(self.group_count, 0, dtype=self._dtype, device=self.device)]

    def norms(self) -> Tensor:
        """[group, example]. As in clipping, a non-finite gradient counts as zero."""
        norms = torch.cat(self._norms, dim=1)
        return norms.where(norms.isfinite().all(0), 0)

    def add_batch(self, gradients: list[Gradient], size: int, present: Tensor | None = None) -> None:
        norms = self.squared_norms(gradients, size)[0].sqrt()
        self._norms.append(norms if present is None else norms[:, present])
        gradients.clear()

    def add_example(self, gradient: dict[Tensor, Tensor]) -> None:
        self._norms.append(self._norms[0].new_tensor([[g.norm * g.scale] for g in self.measured_example(gradient)]))
