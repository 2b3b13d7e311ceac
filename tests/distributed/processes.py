"""Runs a function in fresh processes, forked from one server that has imported everything, to start quickly."""

import multiprocessing
import os
import socket

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning_dp.strategy", "torch._dynamo", "dp_accounting", "tests.helpers"])


def _in(folder, environment, function, arguments):
    import torch

    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*arguments)


def start(function, *arguments, environment=None):
    process = _CONTEXT.Process(target=_in, args=(os.getcwd(), environment or {}, function, arguments))
    process.start()
    return process


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_ranks(count, function, *arguments, nodes=1):
    """As torchrun starts them. Returns their exit codes, which are None for any that hung."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": "test"}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count // nodes}
    processes = []
    for rank in range(count):
        node, local = divmod(rank, count // nodes)
        environment = shared | {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node}
        processes.append(start(function, *arguments, environment={k: str(v) for k, v in environment.items()}))
    for process in processes:
        process.join(90)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes
