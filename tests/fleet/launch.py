"""Starts the ranks of a job on `device/`, a plug-in with four cards in host memory and Paddle's XCCL collectives."""

import atexit
import contextlib
import functools
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import environment, on_one_core

HERE = Path(__file__).parent
SECONDS = 240


@functools.lru_cache(maxsize=None)
def plug_in():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["sh", HERE / "device" / "build.sh", sys.executable, folder], check=True)
    return folder


def variables(count, on_cpu, folder):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count + 1)]
        master, *endpoints = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    common = {"PADDLE_MASTER": master, "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints), "PADDLE_TRAINERS_NUM": count}
    if on_cpu:
        common.update(PADDLE_DISTRI_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
    else:
        common.update(CUSTOM_DEVICE_ROOT=plug_in(), PADDLE_DISTRI_BACKEND="xccl", PADDLE_XCCL_BACKEND="hostdev")
        common["HOSTDEV_MAILBOX"] = tempfile.mkdtemp(dir=folder)
    for rank, endpoint in enumerate(endpoints):
        own = dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE", "FLAGS_selected_hostdevs"), rank)
        yield {name: str(value) for name, value in {**common, **own, "PADDLE_CURRENT_ENDPOINT": endpoint}.items()}


def launch(arguments, count, folder, on_cpu=False):
    """What each rank wrote. The launcher would end all ranks when the first has ended, and so hide a hang."""
    logs, processes = [folder / f"rank{rank}.log" for rank in range(count)], []
    try:
        for rank, own in enumerate(variables(count, on_cpu, folder)):
            with logs[rank].open("w") as file:
                command = [sys.executable, *map(str, arguments)]
                options = {"cwd": folder, "env": environment(own), "preexec_fn": on_one_core(rank)}
                processes.append(subprocess.Popen(command, stdout=file, stderr=file, **options))
        for process, log in zip(processes, logs):
            assert process.wait(SECONDS) == 0, "\n".join(each.read_text()[-2500:] for each in {log, logs[-1]})
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(count)]
