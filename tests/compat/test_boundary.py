"""Only `_compat` uses what is private in torch or Lightning."""

import ast
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

ROOT = Path(__file__).parents[2]
FILES = [path for folder in ("lightning_dp", "recipes") for path in sorted((ROOT / folder).rglob("*.py"))]
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in FILES if "_compat" not in path.parts
}

LIBRARIES = {"torch", "lightning", "torchmetrics"}
LOOPS = {"fit_loop", "validate_loop", "test_loop", "predict_loop"}
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}
BY_NAME = {"getattr", "setattr", "hasattr", "delattr", "replaced", "wrapped"}


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.startswith("__")


def private_names(*objects):
    return {name for one in objects for name in dir(one) if is_private(name)}


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


OURS = NAMED_TUPLE | {name for tree in TREES.values() for name in defined_in(tree)}
THEIRS = private_names(torch.nn.Module(), LightningModule(), Trainer(accelerator="cpu", logger=False))
INHERITED = private_names(DDPStrategy(), SingleDeviceStrategy())


def is_foreign(owner, name):
    """Types are not known here, so a private name is foreign unless the package defines it and Lightning does not."""
    if not is_private(name):
        return name in LOOPS
    return name not in OURS or (name in THEIRS | INHERITED and ast.unparse(owner) != "self")


def is_private_access(node):
    match node:
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".") for alias in names]
            return any(path[0] in LIBRARIES and any(map(is_private, path)) for path in paths)
        case ast.Attribute(value=ast.Name(id="self")):
            return False
        case ast.Attribute(value=owner, attr=name):
            return is_foreign(owner, name)
        case ast.Call(func=ast.Name(id=function), args=[owner, ast.Constant(value=name), *_]) if function in BY_NAME:
            return is_foreign(owner, name)
        case ast.Subscript(value=ast.Call(func=ast.Name(id="vars"), args=[owner]), slice=ast.Constant(value=name)):
            return is_foreign(owner, name) or ast.unparse(owner).endswith("trainer")
    return False


def private_accesses(tree):
    found = [node for node in ast.walk(tree) if is_private_access(node)]
    for kind in ast.walk(tree):
        if isinstance(kind, ast.ClassDef) and any(ast.unparse(base).endswith("Strategy") for base in kind.bases):
            found += [node for node in ast.walk(kind) if isinstance(node, ast.Attribute) and node.attr in INHERITED]
    return sorted({f"line {node.lineno}: {ast.unparse(node)}" for node in found})


def test_no_private_access_is_outside_compat():
    found = {name: private_accesses(tree) for name, tree in TREES.items()}
    assert {name: accesses for name, accesses in found.items() if accesses} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "torch._foreach_add_(a, b)",
        "self.trainer.fit_loop",
        "module._trainer",
        "getattr(strategy, '_start_method', None)",
        "replaced(trainer, '_loggers', [])",
        "vars(self._trainer)['callbacks']",
        "class Mine(DDPStrategy):\n def start(self): return self._start_method",
    ],
)
def test_the_scan_finds_each_kind_of_access(source):
    assert private_accesses(ast.parse(source))
