"""A patch or a read of the stack fails loudly when its target is gone."""

from types import SimpleNamespace

import pytest
from torch import nn

from lightning_dp._compat.call_stack import callers_variable, running_calls
from lightning_dp._compat.patching import replaced, wrapped


class Library:
    def run(self, hook, path="given"):
        return hook()


@pytest.mark.parametrize("owner", [Library, Library(), SimpleNamespace(run=1), type("Heir", (Library,), {})])
def test_a_patch_leaves_nothing_even_after_an_error(owner):
    before = dict(vars(owner))
    with replaced(owner, "run", 2):
        assert owner.run == 2
    with pytest.raises(KeyError), replaced(owner, "run", 2):
        raise KeyError
    assert dict(vars(owner)) == before


def test_a_wrapper_gets_the_original_first():
    module = nn.Identity()
    with wrapped(module, "forward", lambda forward, x: forward(x) + 1):
        assert module(1) == 2
    assert module(1) == 1


@pytest.mark.parametrize("patch", [replaced, wrapped])
def test_a_renamed_attribute_is_refused(patch):
    with pytest.raises(RuntimeError, match=r"`Library\.gone`.*Install"), patch(Library(), "gone", print):
        pass


def test_the_innermost_call_gives_the_variable():
    library = Library()
    assert library.run(lambda: library.run(lambda: callers_variable(Library, "run", "path"), "inner")) == "inner"


@pytest.mark.parametrize(("function", "variable"), [("gone", "path"), ("run", "gone")])
def test_a_renamed_function_or_variable_is_refused_even_while_it_is_not_running(function, variable):
    with pytest.raises(RuntimeError, match="gone`"):
        list(running_calls(Library, function, variable))


def test_a_caller_that_is_absent_is_refused():
    with pytest.raises(RuntimeError, match="a call from `run`"):
        callers_variable(Library, "run", "path")
