"""Makes Lightning tell `provenance` of the weights that it loads. This file is imported as soon as Lightning is.

`load_from_checkpoint` involves no Trainer, and a plain fit involves no code of ours, so no public hook can serve.
"""

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch.core import saving
from lightning.pytorch.strategies import Strategy

from lightning_dp import provenance


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _load_new_model(load: Callable[..., Any], kind: type, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    model = load(kind, checkpoint, *args, **kwargs)
    provenance.mark_loaded(model, checkpoint)
    return model


def _load_into_model(load: Callable[..., Any], strategy: Strategy, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    provenance.note_plain_training()  # Otherwise the loaded values would pass for an optimizer's work.
    load(strategy, checkpoint, *args, **kwargs)
    provenance.mark_loaded(strategy.lightning_module, checkpoint)


def _tear_down(teardown: Callable[..., Any], strategy: Strategy) -> None:
    provenance.note_plain_training()  # The model is still certain to exist here.
    teardown(strategy)


_wrap(saving, "_load_state", _load_new_model)
_wrap(Strategy, "load_model_state_dict", _load_into_model)
_wrap(Strategy, "teardown", _tear_down)
