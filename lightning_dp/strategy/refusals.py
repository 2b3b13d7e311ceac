"""Trainer and model settings that private training cannot honour. Each is refused before step 1."""

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from lightning_dp._compat import lightning_internals
from lightning_dp._compat.torch_internals import has_backward_hooks
from lightning_dp.callbacks import AdaptiveClipping, AutomaticClipping, InitialClipNorm, PrivacyBudget
from lightning_dp.engine.batch_norm import batch_norms
from lightning_dp.errors import PrivacyError
from lightning_dp.strategy.settings import Settings

_TUNER = "The Tuner picks a setting from raw training runs, which ε would not cover. Tune on public or proxy data."
_CALLBACKS = {
    callbacks.LearningRateFinder: _TUNER,
    callbacks.BatchSizeFinder: _TUNER + " If memory is short, set `max_physical_batch_size` on the strategy.",
    callbacks.GradientAccumulationScheduler: (
        "`GradientAccumulationScheduler` changes the sample rate during the run. Set one `accumulate_grad_batches`."
    ),
}
_OPTIMIZERS = {
    torch.optim.LBFGS: "LBFGS needs raw losses and several gradients of one batch. Use SGD or Adam.",
    torch.optim.SparseAdam: "`SparseAdam` needs sparse gradients, but every row must get noise. Use Adam.",
}


def _refuse_if(condition: object, message: str) -> None:
    if condition:
        raise PrivacyError(message)


def _has(trainer: Trainer, kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in lightning_internals.callbacks(trainer))


def refuse_trainer_settings(trainer: Trainer) -> None:
    module = trainer.lightning_module
    _refuse_if(
        not module.automatic_optimization,
        "Manual optimization calls `backward` and `step` itself, past the clipping and the noise. Use automatic "
        "optimization with one optimizer; parameter groups can have their own settings.",
    )
    _refuse_if(
        is_overridden("backward", module),
        "The module overrides `backward`, which private training replaces. Remove it; to change the noised gradient, "
        "use `on_before_optimizer_step`.",
    )
    _refuse_if(
        is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True),
        "`training_step(dataloader_iter)` fetches its own batches. Write `training_step(batch, batch_idx)`.",
    )
    _refuse_if(
        vars(trainer)["overfit_batches"],
        "`overfit_batches` repeats the same batches, so they are not Poisson samples. Train on a `Subset` instead.",
    )
    _refuse_if(
        trainer.precision not in ("32-true", "64-true", "bf16-mixed", "bf16-true"),
        f"`precision={trainer.precision!r}` needs a loss scale, which would follow the raw gradients. "
        "Use `precision='bf16-mixed'`.",
    )
    for kind, message in _CALLBACKS.items():
        _refuse_if(_has(trainer, kind), message)


def refuse_pairings(trainer: Trainer, settings: Settings) -> None:
    _refuse_if(
        vars(trainer)["fast_dev_run"] and (budget := PrivacyBudget.of(trainer)) and budget.ledger,
        "`fast_dev_run` would spend the whole ε on a step or two, and charge it to the dataset's ledger for good. "
        "Try the code on made-up data, with no `ledger`.",
    )
    _refuse_if(
        _has(trainer, AutomaticClipping) and (_has(trainer, AdaptiveClipping) or _has(trainer, InitialClipNorm)),
        "`AutomaticClipping` has no clip norm for `AdaptiveClipping` or `InitialClipNorm` to find. Keep one of them.",
    )
    _refuse_if(
        settings.bands != 1 and _has(trainer, AdaptiveClipping),
        "No proof covers correlated noise with `AdaptiveClipping`. Use `bands=1`, or fix the clip norm before step 1 "
        "with `InitialClipNorm` or `AutomaticClipping`.",
    )
    _refuse_if(
        settings.bands != 1 and vars(trainer)["reload_dataloaders_every_n_epochs"],
        "Correlated noise needs each example to keep its place in the dataset, which a reloaded loader may change. "
        "Use `bands=1`, or leave `reload_dataloaders_every_n_epochs` at 0.",
    )


def refuse_model_settings(trainer: Trainer) -> None:
    module = trainer.lightning_module
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        _refuse_if(
            nn.parameter.is_lazy(tensor),
            f"`{name}` belongs to a lazy layer and has no shape yet. Run the model once on made-up input first.",
        )
    for kind, message in _OPTIMIZERS.items():
        _refuse_if(any(isinstance(optimizer, kind) for optimizer in trainer.optimizers), message)
    _refuse_if(
        trainer.gradient_clip_val
        and trainer.gradient_clip_algorithm == "value"
        and any(hasattr(optimizer, "observe_noise") for optimizer in trainer.optimizers),
        "Clipping by value changes the noise in a way that `DPAdam` cannot follow. "
        'Use `gradient_clip_algorithm="norm"`.',
    )
    _refuse_if(
        _has(trainer, callbacks.StochasticWeightAveraging) and batch_norms(module),
        "`StochasticWeightAveraging` ends by recomputing BatchNorm statistics from raw training data. Use the "
        "`WeightAveraging` callback, or `lightning_dp.fix_model(model, batch_norm='group_norm')`.",
    )


def refuse_parameters(module: nn.Module, trainable: list[Tensor]) -> None:
    _refuse_if(not trainable, "The model has no trainable parameter. Set `requires_grad` on those to train.")
    for name, parameter in module.named_parameters():
        _refuse_if(
            parameter.requires_grad and parameter.is_complex(),
            f"`{name}` is complex. Store it as real numbers, and use `torch.view_as_complex` in `forward`.",
        )
        _refuse_if(
            parameter.requires_grad and has_backward_hooks(parameter),
            f"`{name}` has a gradient hook, which would see raw gradients. Read or change the noised `.grad` in "
            "`on_before_optimizer_step` instead.",
        )
