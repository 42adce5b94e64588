"""The soak's own `octavo serve`, on the loopback address, and what Linux says that it holds."""

from __future__ import annotations

import contextlib
import http.client
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# Less than the requests that wait would need, so that pages are taken back and prefixes forgotten.
_CACHE_BYTES = 32 << 20
_GAUGES = ("octavo_open_requests", "octavo_queued_items", "octavo_kv_cache_bytes")


class Sample(NamedTuple):
    resident: float  # in MB
    private: float  # the part of that which is not mapped from files, and so where a leak would be
    threads: int
    files: int
    cpu_seconds: float


class Server:
    def __init__(self, process: subprocess.Popen[bytes], messages: Path) -> None:
        self._process, self._messages = process, messages
        while not (announced := re.search(r" at http://127\.0\.0\.1:(\d+)\n", said := messages.read_text())):
            if process.poll() is not None:
                raise SystemExit(f"the server did not start:\n{said}")
            time.sleep(0.05)
        self.port, self._announced = int(announced[1]), announced.end()

    def sample(self) -> Sample:
        if self._process.poll() is not None:
            raise SystemExit(f"the server died: {self.stop()}")
        folder = Path(f"/proc/{self._process.pid}")
        status = {name: int(count) for name, count in re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text())}
        ticks = sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:13]))
        megabytes = (status[name] * 1024 / 1e6 for name in ("VmRSS", "RssAnon"))
        files = len(os.listdir(folder / "fd"))
        return Sample(next(megabytes), next(megabytes), status["Threads"], files, ticks / os.sysconf("SC_CLK_TCK"))

    def leftovers(self) -> list[str]:
        """Its metrics that count work in hand, if they are not zero."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return [line for line in lines if line.startswith(_GAUGES) and float(line.split()[-1])]

    def stop(self) -> list[str]:
        """What is wrong with how it ends: its status, and anything that it wrote to standard error."""
        self._process.terminate()
        status, said = self._process.wait(), self._messages.read_text()[self._announced :]
        return [f"the server exited with {status}"] * bool(status) + [f"the server said: {said[:3000]}"] * bool(said)


@contextlib.contextmanager
def serving(files: Iterable[Path], threads: int) -> Iterator[Server]:
    flags = "--port", 0, "--threads", threads, "--max-cache-bytes", _CACHE_BYTES
    command = [sys.executable, "-m", "octavo", "serve", *map(str, (*files, *flags))]
    with (
        tempfile.NamedTemporaryFile() as messages,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=messages) as process,
    ):
        try:
            yield Server(process, Path(messages.name))
        finally:
            process.kill()
