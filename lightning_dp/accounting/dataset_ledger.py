"""One file that holds a dataset's total (ε, δ), and every release charged to it.

Entries add up by sequential composition. A change takes a lock, reads the file, and replaces it whole, so a process
that is killed leaves the old file or the new one, and reading needs no lock.
"""

import contextlib
import json
import math
import os
import shlex
import shutil
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from lightning_dp.accounting import reservations
from lightning_dp.accounting.unit_names import PERSON, is_same_unit
from lightning_dp.errors import PrivacyError, require_integer, require_number
from lightning_dp.files import Format, JsonObject, replacing

#: Room for ten training runs at the largest δ that a run takes by default.
DEFAULT_DELTA = 1e-4

_KIND = "lightning-dp dataset ledger"
_FORMAT = Format(version=2, remedy="What was spent is unknown. Check the path, or restore the file from a backup.")
_LARGEST_BYTES = 2**26
_LOCK_SECONDS = 120


class Amount(NamedTuple):
    """An (ε, δ): the total, the spending or the balance of a `DatasetLedger`."""

    epsilon: float
    delta: float

    def __str__(self) -> str:
        return f"ε = {self.epsilon!r}, δ = {self.delta!r}"


@dataclass(frozen=True)
class Charge:
    """One release, or one training run (`key`) with all its resumes, which has taken `progress` steps."""

    epsilon: float
    delta: float
    kind: str
    description: str
    time: str
    key: str | None
    progress: int
    #: What its ε protects. None if that was not given, as in every entry of format 1.
    unit: str | None = None


@dataclass
class LedgerStatement:
    """What a ledger held at one moment."""

    total: Amount
    entries: list[Charge]

    @property
    def unit(self) -> str | None:
        """What the entries protect, by the most specific name that one gives."""
        named = [entry.unit for entry in self.entries if entry.unit is not None]
        return min(named, key=lambda unit: unit.strip().casefold() == PERSON, default=None)

    @property
    def spent(self) -> Amount:
        return Amount(*map(float, self._exactly_spent()))

    @property
    def balance(self) -> Amount:
        """Rounded down, so that charging exactly the balance succeeds."""
        return Amount(*map(_float_at_most, self._exactly_left()))

    @property
    def is_overspent(self) -> bool:
        return min(self._exactly_left()) < 0

    def _exactly_spent(self) -> list[Fraction]:
        return [sum((_exact(getattr(entry, name)) for entry in self.entries), Fraction()) for name in Amount._fields]

    def _exactly_left(self) -> list[Fraction]:
        return [_exact(total) - spent for total, spent in zip(self.total, self._exactly_spent(), strict=True)]


class DatasetLedger:
    """The budget of one dataset, across training runs, sweeps and reports, safe to share between processes.

    Each release is written down before it is made, and one that would pass the total is refused. So all that is
    charged here is together (`total.epsilon`, `total.delta`)-DP.

    Args:
        path: An existing ledger's file. `create` starts a new one.

    Example:
        ```python
        DatasetLedger.create("patients.ledger", epsilon=10.0)
        budget = PrivacyBudget(epsilon=3.0, ledger="patients.ledger")
        ```
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Resolved, so that every name of the file takes the same lock, and a link is written through, not replaced.
        self.path = Path(path).expanduser().resolve()
        self.statement()

    def __repr__(self) -> str:
        return f"DatasetLedger({str(self.path)!r})"

    @classmethod
    def create(cls, path: str | os.PathLike[str], epsilon: float, delta: float = DEFAULT_DELTA) -> Self:
        """Start a ledger with this total. An existing file is never overwritten."""
        total = _amount(require_number("epsilon", epsilon, above=0), delta)
        file = Path(path).expanduser().resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        with _locked(file):
            if file.exists():
                raise PrivacyError(
                    f"{file} already exists, and replacing a ledger would forget what was spent. "
                    "Use it as it is, or give a different dataset's ledger another name."
                )
            _write(file, LedgerStatement(total, []))
        return cls(file)

    def statement(self) -> LedgerStatement:
        """Read the file. `entries`, `unit`, `total`, `spent` and `balance` each read it anew."""
        return _read(self.path)

    @property
    def entries(self) -> list[Charge]:
        return self.statement().entries

    @property
    def unit(self) -> str | None:
        return self.statement().unit

    @property
    def total(self) -> Amount:
        return self.statement().total

    @property
    def spent(self) -> Amount:
        return self.statement().spent

    @property
    def balance(self) -> Amount:
        return self.statement().balance

    def charge(
        self,
        epsilon: float,
        delta: float,
        *,
        kind: str,
        description: str,
        unit: str | None = None,
        key: str | None = None,
        progress: int = 0,
        next_steps: int = 0,
        reservation: str | None = None,
    ) -> None:
        """Write a release down before it is made, or refuse it. The entry is on disk when this returns.

        `unit` is what its ε protects: "row", a name such as "patient", or "person" for any unit but a row. One that
        differs from the earlier entries' is refused.

        A training run passes its id as `key`, its steps so far as `progress`, and the cost of the whole run. If it
        continues from the furthest step on record, its entry rises to that cost. From an earlier step it is a fork of
        an older copy, which repeats steps with new noise, and pays in full. `next_steps` go on record at once, so
        that of two copies which resume together, one is a fork. The run may draw on its own `reservation`.
        """
        entry = _entry(epsilon, delta, kind, description, key, progress, unit)
        with _locked(self.path):
            self._check(entry, reservation)
            _write(self.path, _with(self.statement(), entry, next_steps))

    def require(
        self,
        epsilon: float,
        delta: float,
        key: str | None = None,
        progress: int = sys.maxsize,
        *,
        unit: str | None = None,
    ) -> None:
        """Refuse what `charge` would refuse now, and write nothing. With no `progress`, the run is taken as no fork."""
        self._check(_entry(epsilon, delta, "", "", key, progress, unit))

    def reserve(
        self, reservation: str, epsilon: float, delta: float, key: str, progress: int, unit: str | None
    ) -> None:
        """As `require`, and keep others from spending the amount until it is cancelled or the end of this process."""
        entry = _entry(epsilon, delta, "", "", key, progress, unit)
        with _locked(self.path):
            self._check(entry, reservation)
            reservations.make(self.path, reservation, vars(entry))

    def note_progress(self, key: str, progress: int) -> None:
        """Record that a charged run has taken `progress` steps, so that a resume from before them counts as a fork."""
        progress = require_integer("progress", progress, at_least=0)
        with _locked(self.path):
            statement = self.statement()
            if not (own := _places(statement, key)):
                raise PrivacyError(f"The ledger {self.path} has no entry for the run {key}. Charge the run first.")
            if progress > statement.entries[own[-1]].progress:
                statement.entries[own[-1]] = replace(statement.entries[own[-1]], progress=progress)
                _write(self.path, statement)

    def _check(self, new: Charge, reservation: str | None = None) -> None:
        before = self.statement()
        if not is_same_unit(before.unit, new.unit):
            raise PrivacyError(
                f"The ledger {self.path} counts ε for each {before.unit}, and this release for each {new.unit}. Those "
                f"do not add up. Protect each {before.unit} here too, or keep a ledger for each unit. If the two "
                f'names mean the same, write `PrivacyUnits(..., name="{before.unit}")`.'
            )
        reserved = reservations.of_others(self.path, reservation)
        for terms in reserved:
            before = _with(before, Charge(**terms))
        if _with(before, new).is_overspent:
            is_fork = _is_fork(before, new)
            others = " That allows for a run which has begun and is not yet charged in full." * bool(reserved)
            fork = " It resumes from an older copy of a run that has gone further, so it pays in full." * is_fork
            raise PrivacyError(
                f"This needs {Amount(new.epsilon, new.delta)}, but the ledger {self.path} has only {before.balance} "
                f"left of {before.total}.{others}{fork} Ask for a smaller ε or δ. "
                f"`lightning-dp ledger {shlex.quote(str(self.path))}` shows what was spent."
            )


def _is_fork(statement: LedgerStatement, new: Charge) -> bool:
    return any(statement.entries[place].progress > new.progress for place in _places(statement, new.key))


def _with(before: LedgerStatement, new: Charge, next_steps: int = 0) -> LedgerStatement:
    entries, own, is_fork = list(before.entries), _places(before, new.key), _is_fork(before, new)
    new = replace(new, progress=new.progress + next_steps)
    if own and not is_fork:
        # Which of several forks goes on is unknown. Raising the cheapest costs at least as much as any other.
        place = min(own, key=lambda place: (entries[place].epsilon, entries[place].delta))
        old = entries[place]
        epsilon, delta = max(old.epsilon, new.epsilon), max(old.delta, new.delta)
        entries[place] = replace(new, epsilon=epsilon, delta=delta, time=old.time, unit=new.unit or old.unit)
    else:
        entries.append(new)
    return LedgerStatement(before.total, entries)


def _entry(
    epsilon: float, delta: float, kind: str, description: str, key: str | None, progress: int, unit: str | None
) -> Charge:
    if unit is not None and not (isinstance(unit, str) and unit.strip()):
        raise PrivacyError(f"`unit` must be a name such as 'row' or 'patient', but is {unit!r}.")
    if epsilon == math.inf:
        raise PrivacyError(
            "A release with no noise has ε = ∞, which no ledger can pay for. Add noise, or set a budget."
        )
    now = datetime.now(UTC).isoformat(timespec="seconds")
    progress = require_integer("progress", progress, at_least=0)
    return Charge(*_amount(epsilon, delta), str(kind), str(description), now, key, progress, unit)


def _amount(epsilon: float, delta: float) -> Amount:
    return Amount(require_number("epsilon", epsilon, at_least=0), require_number("delta", delta, at_least=0, below=1))


def _places(statement: LedgerStatement, key: str | None) -> list[int]:
    return [place for place, entry in enumerate(statement.entries) if key is not None and entry.key == key]


def _exact(value: float) -> Fraction:
    """The number as it is written, so that three charges of 0.1 make 0.3."""
    return Fraction(repr(value))


def _float_at_most(value: Fraction) -> float:
    nearest = float(value)
    return nearest if _exact(nearest) <= value else math.nextafter(nearest, -math.inf)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Wait until no other process is changing the ledger."""
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise PrivacyError(
            f"Another process has held the ledger {path} for {_LOCK_SECONDS} s. If it is suspended, resume or end it."
        ) from None


def _read(path: Path) -> LedgerStatement:
    if not path.is_file():
        raise PrivacyError(
            f"There is no ledger at {path}. Check the path. To start a new budget for a dataset, run: "
            f"lightning-dp ledger {shlex.quote(str(path))} --create --epsilon TOTAL"
        )
    return _FORMAT.read(path, _verified)


def _verified(stored: JsonObject) -> LedgerStatement:
    if stored.get("format") != _KIND:
        raise ValueError("it is not a ledger")
    if stored.pop("checksum") != _checksum(stored):
        raise ValueError("it does not match its checksum, so it may have been edited")
    return LedgerStatement(Amount(**stored["total"]), [Charge(**entry) for entry in stored["entries"]])


def _write(path: Path, statement: LedgerStatement) -> None:
    fields = {"total": statement.total._asdict(), "entries": [vars(entry) for entry in statement.entries]}
    stored = {"format": _KIND} | _FORMAT.stamp(fields)
    content = json.dumps(stored | {"checksum": _checksum(stored)}, indent=1).encode() + b"\n"
    if len(content) > _LARGEST_BYTES:
        raise PrivacyError(f"The ledger {path} would pass {_LARGEST_BYTES >> 20} MiB. Start one with its balance.")
    with replacing(path) as partial:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)


def _checksum(stored: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(stored, sort_keys=True).encode()):08x}"
