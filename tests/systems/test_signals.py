"""Stopping and starting. Each process raises its own signal, since Windows sends them only through a console."""

import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from releases.fixtures import PREDICTIONS, V1

EMBEDDER = V1 / "embedder.octavo"
UNTIL_TOLD = """
import os, signal, sys, threading, time
from octavo.cli import main
def signal_when_told(number):
    while not os.path.exists("stop"):
        time.sleep(0.05)
    signal.raise_signal(number)
threading.Thread(target=signal_when_told, args=[int(sys.argv.pop(1))], daemon=True).start()
main()
"""
INTERRUPTED = """
import signal, sys, threading, octavo
model = octavo.load(sys.argv[1])
before = model.predict(["a cat"])
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
try:
    while True:
        model.predict(["the dog ran to paris and " * 10] * 500)
except KeyboardInterrupt:
    assert (model.predict(["a cat"])[0] == before[0]).all()
"""


@pytest.mark.parametrize("name", [name for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)])
def test_the_server_answers_keeps_its_port_and_stops_cleanly(command, name):
    number, pipes = getattr(signal, name), dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
    arguments = [sys.executable, "-c", UNTIL_TOLD, str(int(number)), "serve", EMBEDDER, "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, **pipes) as server:
        try:
            url, recorded = server.stderr.readline().split()[-1].decode(), PREDICTIONS["embedder"]
            answer = httpx.post(f"{url}/embed", json={"inputs": recorded["items"]}, timeout=60, trust_env=False)
            assert np.array_equal(np.float32(answer.json()), recorded["results"])
            if name == "SIGINT":
                assert "cannot listen" in command("serve", EMBEDDER, "--port", url.split(":")[-1], status=2)
            Path("stop").touch()
            assert (server.communicate(timeout=60)[1], server.returncode) == (b"", 0)
        finally:
            server.kill()


def test_ctrl_c_stops_a_call_and_the_model_goes_on():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED, EMBEDDER], input=b"", capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
