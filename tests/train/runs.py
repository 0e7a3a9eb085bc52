"""Small runs, in this process or in others."""

import json
import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager

import safetensors.torch
import torch

from train.cli.train import main

SMALL = ["--width", "8", "--depth", "1", "--epochs", "2", "--lr", "0.01"]
SMALL += ["--device", "cpu", "--no-plots"]

# A fork of a server that has imported these starts in milliseconds.
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["train.experiment", "torch._dynamo", "pytest"])


def read_run(directory):
    epochs = [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]
    return epochs, json.loads((directory / "result.json").read_text())


def read_outcome(directory):
    """Returns a run's metrics, weights and checkpoint, without its timings."""
    epochs, result = read_run(directory)
    last = safetensors.torch.load_file(directory / "checkpoint.safetensors")
    return (
        [epoch | {"train_seconds": 0} for epoch in epochs],
        result["test"],
        (directory / "model.safetensors").read_bytes(),
        safetensors.torch.save(last),
    )


def run_cli(argv):
    sys.exit(main(argv))


@contextmanager
def start_processes(function, *args, ranks=1):
    """Starts `function(*args)` on each rank, with torchrun's variables for the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "WORLD_SIZE": str(ranks),
        "SCHUR_CACHE": os.environ["SCHUR_CACHE"],
    }
    workers = [
        _FORK_SERVER.Process(
            target=_run_rank, args=(variables | {"RANK": str(rank)}, function, args)
        )
        for rank in range(ranks)
    ]
    for process in workers:
        process.start()
    try:
        yield workers
    finally:
        for process in workers:
            process.kill()
            process.join()


def wait_for_exit_codes(workers):
    """The code is None for a process that has not exited within the timeout."""
    for process in workers:
        process.join(120)
    return [process.exitcode for process in workers]


def _run_rank(variables, function, args):
    os.environ.update(variables)
    torch.set_num_threads(1)
    function(*args)
