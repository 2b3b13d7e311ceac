"""The strategy's arguments, checked, and what a run remembers between fits and in its checkpoints."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_dp.accounting import ACCOUNTANTS, CHECKPOINT_KEY, Ledger
from lightning_dp.core import SecretRandom
from lightning_dp.errors import PrivacyError, require_choice, require_integer, require_number

FORMAT_VERSION = 2
#: The name of the only group of parameters, unless `LayerNoise` makes others.
WHOLE_MODEL = ""


@dataclass(frozen=True)
class Settings:
    """`max_physical_batch_size` and `compile` bear on speed and memory only; the others bear on privacy."""

    noise_multiplier: float | None
    max_grad_norm: float
    max_physical_batch_size: int | None
    accountant: str
    compile: bool
    log_raw_metrics: bool
    unsafe_seed: int | None
    bands: int | Literal["auto"]
    new_people: bool = False

    def __post_init__(self) -> None:
        if self.noise_multiplier is not None:
            require_number("noise_multiplier", self.noise_multiplier, at_least=0)
        require_number("max_grad_norm", self.max_grad_norm, above=0, at_most=1e18)
        require_choice("accountant", self.accountant, ACCOUNTANTS)
        require_choice("log_raw_metrics", self.log_raw_metrics, (False, True))
        require_choice("compile", self.compile, (False, True))
        require_choice("new_people", self.new_people, (False, True))
        if self.bands != "auto":
            require_integer("bands", self.bands, at_least=1)
        if self.unsafe_seed is not None:
            require_integer("unsafe_seed", self.unsafe_seed, at_least=0)
        if self.max_physical_batch_size is not None:
            require_integer("max_physical_batch_size", self.max_physical_batch_size, at_least=1)

    def random(self, *purpose: int | str) -> SecretRandom:
        """With an unsafe seed, `purpose` keeps streams apart, so that a resume does not repeat its noise."""
        return SecretRandom(None if self.unsafe_seed is None else (int(self.unsafe_seed), *purpose))


@dataclass
class Record:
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
            "version": FORMAT_VERSION,
            "ledger": self.ledger.to_dict(),
            "clip_norms": dict(self.clip_norms),
            "means": dict(self.means),
            "process_batch_size": self.process_batch_size,
            "journal_folders": list(self.journal_folders),
            "dataset_ledger": self.dataset_ledger,
        }

    @classmethod
    def load_from(cls, checkpoint: Mapping[str, Any]) -> "Record | None":
        if CHECKPOINT_KEY not in checkpoint:
            return None
        try:
            state = checkpoint[CHECKPOINT_KEY]
            if state["version"] == 1:
                norms = {} if state["clip_norm"] is None else {WHOLE_MODEL: state["clip_norm"]}
                state = {**state, "clip_norms": norms, "dataset_ledger": None}
            elif state["version"] != FORMAT_VERSION:
                raise PrivacyError(
                    f"The checkpoint's privacy record has format {state['version']!r}, and this lightning-dp reads "
                    f"up to {FORMAT_VERSION}. Upgrade lightning-dp."
                )
            ledger, folders = Ledger.from_dict(state["ledger"]), list(map(str, state["journal_folders"]))
            norms, means = dict(state["clip_norms"]), dict(state["means"])
            return cls(ledger, norms, means, state["process_batch_size"], folders, state["dataset_ledger"])
        except (KeyError, TypeError) as error:
            raise PrivacyError(
                "The checkpoint's privacy record is damaged, so what the run has spent is unknown. "
                "Use an intact checkpoint."
            ) from error

    def absorb(self, other: "Record") -> None:
        """The ledger never rewinds. The clip norms go with the weights."""
        self.ledger.absorb(other.ledger)
        self.clip_norms = other.clip_norms
        self.dataset_ledger = self.dataset_ledger or other.dataset_ledger
        self.means = other.means | self.means
        self.process_batch_size = other.process_batch_size
        self.note_folders(other.journal_folders)

    def note_folders(self, folders: Iterable[object]) -> None:
        self.journal_folders = list(dict.fromkeys([*self.journal_folders, *map(str, folders)]))
