"""What changes when a run has several processes, each of which runs the whole command line."""

import os
from typing import Any

import lightning as L
import torch.distributed
from lightning.pytorch.callbacks import Checkpoint

from lightning_dp._compat import lightning_internals
from lightning_dp.cli.privacy_options import is_privacy_callback
from lightning_dp.cli.usage_errors import UsageError


def place_in_run(settings: dict[str, Any]) -> tuple[int, int]:
    """This process's global rank and the number of processes, as a Trainer with these settings resolves them."""
    hardware = {name: settings[name] for name in ("accelerator", "devices", "num_nodes", "plugins")}
    probe = L.Trainer(**hardware, logger=False)
    if probe.world_size == 1 and (started := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise UsageError(
            f"WORLD_SIZE says that {started} processes were started, but the Trainer has one device, so each would "
            "train alone and spend its own ε. Set --trainer.devices and --trainer.num_nodes to match."
        )
    return probe.global_rank, probe.world_size


def refuse_spawning(trainer: L.Trainer) -> None:
    if lightning_internals.spawns_processes(trainer.strategy):
        raise UsageError(
            "`trainer.strategy` spawns or forks its processes, whose optimizer state would not reach the checkpoint. "
            "Leave `start_method` at popen."
        )


class ShareFolder(L.Callback):
    """Only rank 0 claims the folder. The others learn its name as soon as the processes are connected."""

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        lightning_internals.set_root_folder(trainer, trainer.strategy.broadcast(trainer.default_root_dir))


def leave_group(trainer: L.Trainer) -> None:
    """After this, no metric waits for the other processes."""
    if trainer.world_size > 1:
        trainer.strategy.barrier()
        torch.distributed.destroy_process_group()


def evaluator(trainer: L.Trainer) -> L.Trainer:
    """A Trainer that counts each example once. Across processes, Lightning repeats a few to even out the shares."""
    if trainer.world_size == 1:
        return trainer
    device = trainer.strategy.root_device
    callbacks = lightning_internals.callbacks(trainer)
    alone = L.Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        plugins=[trainer.precision_plugin],
        logger=trainer.loggers,
        callbacks=[c for c in callbacks if not isinstance(c, Checkpoint) and not is_privacy_callback(type(c))],
        default_root_dir=trainer.default_root_dir,
        limit_val_batches=trainer.limit_val_batches,
        limit_test_batches=trainer.limit_test_batches,
        inference_mode=lightning_internals.uses_inference_mode(trainer),
        enable_checkpointing=False,
        enable_progress_bar=trainer.progress_bar_callback is not None,
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )
    # So that its rows in the log carry the epoch and step that training reached.
    lightning_internals.copy_progress(trainer, alone)
    return alone
