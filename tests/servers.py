"""Runs the real `octavo serve` command on a free port of the loopback address."""

import contextlib
import re
import subprocess
import sys
import time

import httpx


class Server(httpx.Client):
    def __init__(self, process, url):
        super().__init__(base_url=url, timeout=60, trust_env=False)
        self.process, self.url = process, url

    def metric(self, name):
        """Summed over its labels."""
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)))

    def wait_for(self, name, condition):
        deadline = time.monotonic() + 60
        while not condition(self.metric(name)):
            assert time.monotonic() < deadline
            time.sleep(0.005)


@contextlib.contextmanager
def serving(*arguments, python=sys.executable, log=subprocess.DEVNULL):
    command = [python, "-m", "octavo", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=log, stderr=subprocess.PIPE, text=True) as process:
        try:
            announced = next((line for line in process.stderr if not line.startswith(("compiling:", "progress:"))), "")
            assert " at http://127.0.0.1:" in announced, announced
            with Server(process, announced.split()[-1]) as server:
                yield server
        finally:
            process.terminate()
        assert process.stderr.read() == "" and process.wait() == 0
