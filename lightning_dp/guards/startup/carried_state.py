"""Start-up checks of a step that writes. Undoing its writes keeps it private; these refuse a step that needs them."""

from collections.abc import Sequence

from lightning_dp.engine.trees import leaves_of
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.no_harm.dependence import are_alike
from lightning_dp.guards.no_harm.public_state import writes_to_the_model
from lightning_dp.guards.no_trace import holders
from lightning_dp.guards.no_trace.guard import StateGuard
from lightning_dp.guards.startup.single_passes import MadeUpRow, SinglePasses

_NO_MADE_UP_INPUT = (
    "Private training makes that update in a pass on made-up input, and the step runs on none that it has tried. Set "
    "`self.example_batch` to a made-up or public batch of one, as your collate function gives it."
)


def refuse_carried_state(passes: SinglePasses, first: int, second: int) -> None:
    """State that follows only a batch's shapes, as a cache may, is no loss: each pass builds its own."""
    if _differ(passes, (second, second), (first, second)) and _follows_values(passes, first, second):
        raise PrivacyError(
            "`training_step` keeps something from one batch in an attribute and uses it on the next, which would "
            "carry private data past the noise. Compute the loss from the batch and the parameters alone."
        )


def refuse_data_in_the_model(passes: SinglePasses, guard: StateGuard, batches: Sequence[Sequence[int]]) -> None:
    """Batches of one shape must leave the weights and buffers alike."""
    first, *others = ({w.place: w for w in passes.writes(rows) if guard.is_registered(w.holder)} for rows in batches)
    for other in others:
        for place, write in (first | other).items():
            values = [leaves_of(outcome[place].after) if place in outcome else [] for outcome in (first, other)]
            if len(values[0]) != len(values[1]) or not all(map(are_alike, *values)):
                raise writes_to_the_model(guard, write)


def refuse_stalled_state(passes: SinglePasses, row: int) -> None:
    """For a step that runs on no made-up input, whose state can therefore never move."""
    if _differ(passes, (row,), (row, row)):
        raise PrivacyError(f"The loss depends on state that `training_step` updates. {_NO_MADE_UP_INPUT}")
    for write in passes.writes([row]):
        if isinstance(write.holder, holders.ListHolder) and write.before is holders.ABSENT:
            raise PrivacyError(f"`training_step` collects values in `{write.name}`. {_NO_MADE_UP_INPUT}")


def _follows_values(passes: SinglePasses, first: int, second: int) -> bool:
    try:
        return _differ(passes, (MadeUpRow(first), second), (first, second))
    except Exception:  # The step runs on no made-up values, so it cannot be told.
        return True


def _differ(passes: SinglePasses, usual: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether the last row's gradient differs for any parameter, by more than it does when a run is repeated."""
    first, second = passes.gradient(*usual)[0], passes.gradient(*other)[0]
    distances, rounding = first.distances(second), 1e-5 * first.norms() + 1e-7 * first.norms().norm()
    if not (distances > rounding).any():
        return False
    return bool((distances > rounding + 10 * first.distances(passes.gradient(*usual)[0])).any())
