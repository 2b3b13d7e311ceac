"""A process's peak memory, counting the weights but not the dataset. The CPU side needs Linux and glibc."""

import ctypes
import os
from pathlib import Path

import torch
from torch import nn

_M_MMAP_THRESHOLD = -3


def capacity(device: str) -> int:
    return torch.cuda.mem_get_info()[1] if device == "cuda" else _proc_bytes("meminfo", "MemAvailable")


class CudaPeak:
    """Since the start and not since the warm-up, because replaying a CUDA graph allocates nothing."""

    def __init__(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        self._baseline = torch.cuda.memory_allocated()

    def read(self) -> int:
        return torch.cuda.max_memory_allocated() - self._baseline


class ResidentPeak:
    """The growth of the peak resident set. It slows allocation, so a process that uses it must not be timed."""

    def __init__(self, module: nn.Module) -> None:
        # oneDNN keeps kernels for every batch size that it has seen, so the peak would grow with the number of steps.
        os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="0", LRU_CACHE_CAPACITY="1")
        # Freed tensors then go straight back to the system, so that the peak is of live memory, not of fragments.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._baseline = self._peak_without_code() - sum(p.nbytes for p in module.parameters())

    def read(self) -> int:
        return self._peak_without_code() - self._baseline

    @staticmethod
    def _peak_without_code() -> int:
        return _proc_bytes("self/status", "VmHWM") - _proc_bytes("self/status", "RssFile")


def release_large_cache() -> bool:
    """The contenders' caches would not fit on one GPU together. Small ones stay, as refilling takes time."""
    if is_large := torch.cuda.memory_reserved() > capacity("cuda") / 16:
        torch.cuda.empty_cache()
    return is_large


def _proc_bytes(file: str, key: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc", file).read_text().splitlines())
    return int(fields[key].split()[0]) * 1024
