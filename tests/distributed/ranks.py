"""Run checks on real processes, joined by gloo on the loopback interface."""

import datetime
import gc
import inspect
import multiprocessing
import os
import socket

import torch
import torch.distributed as dist

# Each rank is forked from a server that has paid for these imports once.
_PRELOADED = ["torch._dynamo", "tests.distributed.test_ranks"]


def checks_in(*modules):
    return [
        function
        for module in modules
        for name, function in vars(module).items()
        if name.startswith("check_") and inspect.isfunction(function)
    ]


def _rank(rank, count, store, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    gc.freeze()  # a search of the server's objects would copy every page that holds one
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=count, rank=rank)
    for check in checks:
        torch.manual_seed(0)
        check()
    dist.barrier()
    dist.destroy_process_group()


def launch(count, checks, folder):
    """Run each check on `count` ranks. The first failure ends them all, and is raised here."""
    multiprocessing.set_forkserver_preload(_PRELOADED)
    arguments = (count, folder / "store", checks)
    torch.multiprocessing.start_processes(_rank, arguments, count, start_method="forkserver")
