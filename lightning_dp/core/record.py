"""What a run remembers between fits and in its checkpoints."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_dp.accounting import CHECKPOINT_KEY, Ledger
from lightning_dp.core.parameter_groups import WHOLE_MODEL
from lightning_dp.files import Format, JsonObject


def _from_version_1(state: JsonObject) -> JsonObject:
    norms = {} if state["clip_norm"] is None else {WHOLE_MODEL: state["clip_norm"]}
    return {**state, "clip_norms": norms, "dataset_ledger": None}


_FORMAT = Format(2, "What the run has spent is unknown. Use an intact checkpoint.", {1: _from_version_1})


@dataclass
class RunRecord:
    """All of it has been released already, so it is safe in any checkpoint."""

    ledger: Ledger = field(default_factory=Ledger)
    #: Each group's clip norm, where it was estimated or has adapted.
    clip_norms: dict[str, float] = field(default_factory=dict)
    #: The values of private means, by the call that drew them.
    means: dict[str, list[float]] = field(default_factory=dict)
    #: The loader's batch size times the accumulation, which a resume on another number of processes may keep.
    process_batch_size: int | None = None
    #: Where the run's journals are.
    journal_folders: list[str] = field(default_factory=list)
    #: The path of the dataset's ledger, if the run is charged to one.
    dataset_ledger: str | None = None
    #: The name of the run's reservation in that ledger. It ends with the process, so it is not saved.
    reservation: str | None = None

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = {
            "version": _FORMAT.version,
            "ledger": self.ledger.to_dict(),
            "clip_norms": dict(self.clip_norms),
            "means": dict(self.means),
            "process_batch_size": self.process_batch_size,
            "journal_folders": list(self.journal_folders),
            "dataset_ledger": self.dataset_ledger,
        }

    @classmethod
    def load_from(cls, checkpoint: Mapping[str, Any]) -> "RunRecord | None":
        if CHECKPOINT_KEY not in checkpoint:
            return None

        def build(state: JsonObject) -> RunRecord:
            ledger, folders = Ledger.from_dict(state["ledger"]), list(map(str, state["journal_folders"]))
            norms, means = dict(state["clip_norms"]), dict(state["means"])
            return cls(ledger, norms, means, state["process_batch_size"], folders, state["dataset_ledger"])

        return _FORMAT.load(checkpoint[CHECKPOINT_KEY], build, "The checkpoint's privacy record")

    def absorb(self, other: "RunRecord") -> None:
        """The ledger never rewinds. The clip norms go with the weights."""
        self.ledger.absorb(other.ledger)
        self.clip_norms = other.clip_norms
        self.dataset_ledger = self.dataset_ledger or other.dataset_ledger
        self.means = other.means | self.means
        self.process_batch_size = other.process_batch_size
        self.note_folders(other.journal_folders)

    def note_folders(self, folders: Iterable[object]) -> None:
        self.journal_folders = list(dict.fromkeys([*self.journal_folders, *map(str, folders)]))
