"""Takes the place of a clipped sum, to collect each example's gradient norm. Only a release may read them."""

import torch
from torch import Tensor

from lightning_dp.engine.clipping import ClippedSum, Gradient


class NormSurvey(ClippedSum):
    def __init__(self, parameters: list[Tensor], groups: list[int]) -> None:
        super().__init__(parameters, groups)
        self._norms = [self.bound.new_zeros(len(self.bound), 0)]

    def norms(self) -> Tensor:
        """[group, example]. As in clipping, a non-finite gradient counts as zero."""
        norms = torch.cat(self._norms, dim=1)
        return norms.where(norms.isfinite().all(0), 0)

    def add_batch(self, gradients: list[Gradient], size: int, present: Tensor | None = None) -> None:
        norms = self.squared_norms(gradients, size)[0].sqrt()
        self._norms.append(norms if present is None else norms[:, present])
        gradients.clear()

    def add_example(self, gradient: dict[Tensor, Tensor]) -> None:
        self._norms.append(self.bound.new_tensor([[g.norm * g.scale] for g in self.measured_example(gradient)]))
