"""Starts Python in child processes, and kills those that a test leaves running."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest

from tests.support import ROOT


@contextlib.contextmanager
def children():
    """Yields a function that starts `python ARGUMENTS` on some CPU devices.

    Its keywords are environment variables, and None unsets one.
    """
    started = []

    def start(*arguments, devices=1, **variables):
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        variables |= {"JAX_NUM_CPU_DEVICES": devices, "JAX_PLATFORMS": "cpu"}
        variables |= {"PYTHONPATH": os.pathsep.join(paths)}
        environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, arguments)]
        started.append(subprocess.Popen(command, env=environment, **pipes))
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.communicate()


def finished(process, code=0):
    """Waits for a process to exit with `code`, and returns its stdout and stderr."""
    out, err = process.communicate(timeout=600)
    assert process.returncode == code, err
    return out, err


def wait_for(condition, process):
    """Waits until `condition()` holds. Fails if the process ends first."""
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)


def coordinator_address():
    """Returns a free loopback address for `jax.distributed`. Skips if Gloo would use another."""
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Gloo would listen on this machine's own address, which is not loopback")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
