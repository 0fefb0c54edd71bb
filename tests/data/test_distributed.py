"""Several devices, and several processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def run_processes(module, *argument_lists):
    """Run `module` once for each argument list, concurrently, and return the last output lines."""
    options = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    command = [sys.executable, "-m", f"tests.data.{module}"]
    processes = [subprocess.Popen([*command, *args], **options) for args in argument_lists]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [text.splitlines()[-1:] for text in outputs]


def test_four_devices(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    run_processes("on_four_devices", [])


def test_two_processes_get_the_same_fit():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    first, second = run_processes("in_two_processes", [port, "0"], [port, "1"])
    assert first == second != []
