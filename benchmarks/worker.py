"""One long-lived process for each contender, so that its memory and its failures are its own.

Workers are forked from a parent that has imported and built everything. That parent must not start CUDA, run a
backward pass or use several threads, since none of these survives a fork.
"""

import gc
import logging
import multiprocessing
import re
import traceback
import warnings
from dataclasses import dataclass, field
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data import TensorDataset

from benchmarks import memory
from benchmarks.clock import Clock, Reading, Turn
from benchmarks.contenders import Contender, TooLarge
from benchmarks.workloads import Workload, build

THREADS = torch.get_num_threads()
_NOISE = ("does not have many workers", "LeafSpec", "Secure RNG turned off", "Full backward hook", "Tensor Cores")
_build_once = lru_cache(maxsize=1)(build)


@dataclass(frozen=True)
class Job:
    contender: Contender
    model: str
    size: str
    device: str
    data_on_device: bool = False
    batch_size: int | None = None
    rows: int | None = None

    def workload(self) -> Workload:
        """Built in the parent, of which each worker inherits a copy."""
        torch.set_num_threads(1)
        return _build_once(self.model, self.size, batch_size=self.batch_size, rows=self.rows)


@dataclass
class Reply:
    reading: Reading | None = None
    peak_bytes: int | None = None
    gpu: str | None = None
    warnings: list[str] = field(default_factory=list)
    #: "ok", "too large", "out of memory" or "fails".
    status: str = "ok"
    error: str | None = None
    traceback: str | None = None


class Worker:
    def __init__(self, job: Job, tracks_resident_peak: bool = False) -> None:
        job.workload()
        self._arguments = (job, tracks_resident_peak)
        self._setup: Reply | None = None
        self._start("fork")

    def _start(self, method: str) -> None:
        context = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(*self._arguments, theirs, self._pipe))
        self._process.start()
        theirs.close()

    def wait_until_ready(self) -> Reply:
        if self._setup is None:
            self._setup = self._receive()
            if re.search("forked subprocess|initialization error", self._setup.error or ""):
                print("An import has started CUDA, so this worker starts afresh, which is slow.", flush=True)
                self.close()
                self._start("spawn")
                self._setup = self._receive()
        return self._setup

    def run(self, turn: Turn) -> Reply:
        if (setup := self.wait_until_ready()).status != "ok":
            return setup
        return self._receive(after_sending=turn)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self, after_sending: Turn | None = None) -> Reply:
        try:
            if after_sending:
                self._pipe.send(after_sending)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Reply(status="fails", error=f"its process ended with code {self._process.exitcode}")


def _serve(job: Job, tracks_resident_peak: bool, pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # or the worker would wait for ever on a parent that has died
    for name in ("lightning.pytorch", "lightning.fabric", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)
    seen: dict[str, None] = {}

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if not any(phrase in str(message) for phrase in _NOISE):
            seen[str(message)] = None

    warnings.showwarning = note
    try:
        _train(job, tracks_resident_peak, pipe, seen)
        raise RuntimeError("Training ended by itself.")
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    except Exception as error:
        is_oom = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
        status = "too large" if isinstance(error, TooLarge) else "out of memory" if is_oom else "fails"
        summary = str(error) if isinstance(error, TooLarge) else f"{type(error).__name__}: {error}"
        pipe.send(Reply(warnings=list(seen), status=status, error=summary, traceback=traceback.format_exc()))


def _train(job: Job, tracks_resident_peak: bool, pipe: Connection, seen: dict[str, None]) -> None:
    workload, is_cuda = job.workload(), job.device == "cuda"
    torch.set_num_threads(THREADS)
    gc.freeze()  # a collection would otherwise copy every page of objects that the fork shares
    gpu = None
    if is_cuda:
        gpu = torch.cuda.get_device_name()
        torch.zeros(1, device="cuda")  # making the context is no part of anyone's first step
        if job.data_on_device and isinstance(workload.dataset, TensorDataset):
            workload.dataset = TensorDataset(*(tensor.cuda() for tensor in workload.dataset.tensors))
    peak = memory.CudaPeak() if is_cuda else memory.ResidentPeak(workload.module) if tracks_resident_peak else None

    def hand_over(reading: Reading | None) -> Turn:
        pipe.send(Reply(reading, peak.read() if peak else None, gpu, list(seen)))
        return pipe.recv()

    job.contender.train(workload, job.device, Clock(job.device, hand_over(None), hand_over))
