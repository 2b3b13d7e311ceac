"""Models and optimizers that no private step can train. Each is refused before step 1."""

import torch
from torch import Tensor, nn

from lightning_dp._compat.torch_internals import has_backward_hooks
from lightning_dp.errors import refuse_if

_OPTIMIZERS = {
    torch.optim.LBFGS: "LBFGS needs raw losses and several gradients of one batch. Use SGD or Adam.",
    torch.optim.SparseAdam: "`SparseAdam` needs sparse gradients, but every row must get noise. Use Adam.",
}


def refuse_model_and_optimizer(module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        refuse_if(
            nn.parameter.is_lazy(tensor),
            f"`{name}` belongs to a lazy layer and has no shape yet. Run the model once on made-up input first.",
        )
    for kind, message in _OPTIMIZERS.items():
        refuse_if(isinstance(optimizer, kind), message)


def refuse_parameters(module: nn.Module, trainable: list[Tensor]) -> None:
    refuse_if(not trainable, "The model has no trainable parameter. Set `requires_grad` on those to train.")
    for name, parameter in module.named_parameters():
        refuse_if(
            parameter.requires_grad and parameter.is_complex(),
            f"`{name}` is complex. Store it as real numbers, and use `torch.view_as_complex` in `forward`.",
        )
        refuse_if(
            parameter.requires_grad and has_backward_hooks(parameter),
            f"`{name}` has a gradient hook, which would see raw gradients. Read or change the noised `.grad` in "
            "`on_before_optimizer_step` instead.",
        )
