"""Keeps a run's model from being lost: to a full disk, to a kill, or to a run without privacy."""

import math
import tempfile
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.parameter import is_lazy

from lightning_dp.accounting import PrivacyReport
from lightning_dp.accounting.checkpoint import local_path
from lightning_dp.cli.folder import RunFolder
from lightning_dp.cli.output import RECORDS_BYTES, require_room
from lightning_dp.cli.usage_errors import UsageError
from lightning_dp.errors import PrivacyError
from lightning_dp.files import write_text
from lightning_dp.strategy.base import PrivateStrategy

# Beside each trained weight, Adam's two moments and a weight average.
_COPIES_OF_A_TRAINED_WEIGHT = 4


def check_resumable(path: Path) -> None:
    """Lightning would find out only after every image has been read."""
    try:
        torch.load(path, map_location="meta", weights_only=True)["optimizer_states"]
    except Exception as error:  # a damaged pickle can raise almost anything
        problem = "is not a full training checkpoint" if path.is_file() else "is not a file"
        raise UsageError(f"--ckpt_path {path} {problem}. Give the last.ckpt of an earlier run.") from error


def require_room_for_checkpoints(trainer: L.Trainer, model: L.LightningModule) -> None:
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not is_lazy(tensor)]
    size = RECORDS_BYTES + sum(t.nbytes * (_COPIES_OF_A_TRAINED_WEIGHT if t.requires_grad else 1) for t in tensors)
    for folder in _checkpoint_folders(trainer):
        require_room("The folder", folder, size, files=2)  # the old one stays until the new one is whole
    require_room("The temporary folder", Path(tempfile.gettempdir()), size)  # Lightning writes a checkpoint there first


def refuse_replacing_private_model(trainer: L.Trainer) -> None:
    """A run with no guarantee may not save its checkpoints where a private one lies."""
    settings = trainer.strategy.settings if isinstance(trainer.strategy, PrivateStrategy) else None
    if settings and settings.noise_multiplier != 0 and settings.unsafe_seed is None:
        return
    for path in (path for folder in _checkpoint_folders(trainer) for path in sorted(folder.glob("*.ckpt"))):
        try:
            report = PrivacyReport.from_checkpoint(path)
        except PrivacyError:  # it has no privacy ledger
            continue
        if report.epsilon < math.inf and "unsafe_seed" not in report.caveats:
            raise UsageError(
                f"{path} is a private model, and this run, which has no guarantee, could overwrite it. "
                "Choose another folder for the run and its checkpoints."
            )


def _checkpoint_folders(trainer: L.Trainer) -> list[Path]:
    root = Path(trainer.default_root_dir)
    savers = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    chosen = [local_path(saver.dirpath or root / "checkpoints") for saver in savers]
    return list(dict.fromkeys([root.resolve(), *filter(None, chosen)]))


class SaveStart(L.Callback):
    """Saves a new private run before step 1, so that after a kill it goes on with what it has paid for.

    This is also the proof, before the steps are charged, that its checkpoints can be written.
    """

    def __init__(self, config: str) -> None:
        self._config = config
        self._is_saved = False

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        folder = RunFolder(Path(trainer.default_root_dir))
        if trainer.is_global_zero:
            require_room_for_checkpoints(trainer, pl_module)  # a model may have built its layers in `setup`
        trainer.save_checkpoint(folder.start)
        if trainer.is_global_zero:
            write_text(folder.config, self._config)
            self._is_saved = True

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """A refused run leaves the folder free for a corrected command."""
        assert isinstance(trainer.strategy, PrivateStrategy)
        if self._is_saved and isinstance(exception, Exception) and not trainer.strategy.report().steps:
            folder = RunFolder(Path(trainer.default_root_dir))
            folder.config.unlink()
            folder.start.unlink()
