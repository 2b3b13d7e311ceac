"""Compiles every Triton kernel through its own launcher, for GPUs that need not be present.

It fails if a kernel does not compile, needs more shared memory than a GPU has, is not covered here, or is compiled
again for each sequence length.
"""

import importlib
import importlib.util
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

if not importlib.util.find_spec("triton"):
    print("No kernels were compiled, since Triton is not shipped for this platform.")
    sys.exit()

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import lightning_dp
from lightning_dp.core import chacha
from lightning_dp.engine.kernels import normalisation, outer

#: For each compute capability, the most bytes of shared memory that one block can have.
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
LENGTHS = range(8, 288, 7)
#: A tile's height is a power of two from 16 to 128, and long sequences also have tiles off the diagonal.
MOST_VARIANTS = 5


class AbsentGpu:
    """What Triton asks of a driver before it compiles."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its kernels by device.

    def get_current_stream(self, device: int) -> int:
        return 0


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def products(left: torch.Tensor, right: torch.Tensor, window: outer.Window) -> None:
    total, factors = empty(left.shape[2], window.columns, dtype=torch.float32), empty(len(left), dtype=torch.float32)
    outer.norms(left, right, window)
    outer.add_weighted(total, factors, left, right, window)


def linear(length: int) -> None:
    products(empty(8, length, 3072), empty(8, length, 768), outer.Window.of_matrix(length, 768))


def convolution(width: int, height: int = 4) -> None:
    window = outer.Window((height, width), 64, width, (3, 3), padding=(1, 1))
    left, right = empty(8, height * width, 128), empty(8, height, width, 64)
    products(left, right, window)
    outer.write_out(left.float(), right.float(), window, tf32=True)


def layer_norm(length: int) -> None:
    normalisation.layer_sums(empty(8, length, 768), empty(8, length, 768), 1e-5, centred=True)


def group_norm(width: int) -> None:
    pixels, weight = empty(8, 4, width, 64), empty(64, dtype=torch.float32)
    outputs, statistics = normalisation.group_forward(pixels, 32, weight, weight, 1e-5, torch.float32)
    normalisation.group_backward(outputs, pixels, 32, weight, statistics)


def noise(count: int) -> None:
    chacha.add_normal(empty(count, dtype=torch.float32), empty(dtype=torch.float32), 0.01, bytes(chacha.KEY_BYTES))


#: Each launches kernels on operands of the length that it is given.
CASES = (linear, convolution, layer_norm, group_norm, noise)


def launch_each() -> None:
    for case in CASES:
        case(197)
    convolution(8, height=8)  # A square image's sizes are compiled in.


def compiled(capability: int, launch: Callable[[], None]) -> list[tuple[JITFunction, Any]]:
    """Each kernel that `launch` would run, with its binary."""
    launches, run = [], JITFunction.run

    def only_compile(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
        launches.append((kernel, run(kernel, *arguments, **options | {"warmup": True})))

    triton.runtime.driver.set_active(AbsentGpu(capability))
    with mock.patch.object(JITFunction, "run", only_compile):
        launch()
    return launches


def variants(case: Callable[[int], None]) -> Counter[str]:
    """How many times each kernel would be compiled for all of `LENGTHS`."""
    seen = set()

    def note_and_skip(key: str, fn: Any, **_: Any) -> bool:
        seen.add((fn.name, key))
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note_and_skip
        for length in LENGTHS:
            compiled(80, lambda length=length: case(length))
    return Counter(name for name, _ in seen)


def all_kernels() -> set[JITFunction]:
    package = Path(lightning_dp.__file__).parent
    paths = [path for path in package.rglob("*.py") if "triton" in path.read_text(encoding="utf-8")]
    names = [".".join(path.relative_to(package.parent).with_suffix("").parts) for path in paths]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    # An autotuner holds its kernel as `fn`.
    return {kernel for v in values for kernel in (v, getattr(v, "fn", None)) if isinstance(kernel, JITFunction)}


def with_callees(kernels: Iterable[JITFunction]) -> set[JITFunction]:
    found = set(kernels)
    for kernel in list(found):
        named = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
        found |= with_callees(callee for callee in named if isinstance(callee, JITFunction))
    return found


def main() -> None:
    faults = []
    for case in CASES:
        counts = variants(case)
        print(f"{case.__name__}: {len(LENGTHS)} lengths make {counts.total()} variants", flush=True)
        faults += [f"`{name}` has {count} variants." for name, count in counts.items() if count > MOST_VARIANTS]
    for capability, limit in SHARED_MEMORY.items():
        launches = compiled(capability, launch_each)
        print(f"sm{capability}: {len(launches)} kernels compiled", flush=True)
        faults += [
            f"`{kernel.__name__}` needs {binary.metadata.shared} bytes of shared memory; sm{capability} has {limit}."
            for kernel, binary in launches
            if binary.metadata.shared > limit
        ]
        missed = all_kernels() - with_callees(kernel for kernel, _ in launches)
        faults += [f"`{kernel.__name__}` is never compiled. Launch it from one of `CASES`." for kernel in missed]
    sys.exit("\n".join(dict.fromkeys(faults)) or None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        triton.knobs.cache.dir = folder
        main()
