"""Scores a job's chunks as Ray tasks.

Only the scoring moves. This process still reads, journals and writes, so the output is the local one, and the
workers need no shared disk. A few chunks for each worker are out at a time, which bounds memory, and Ray runs a lost
one again. Ray Data is not used, since most of its versions cannot run under Ray Client (ray://).
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from octavo.data.files import Row
from octavo.errors import OctavoError, first_line, missing_extra
from octavo.jobs import journal
from octavo.jobs.job import Scored
from octavo.jobs.scoring import Chunk
from octavo.jobs.work import Work
from octavo.model import Model
from octavo.support.version import __version__

LOCAL = "local"
_CHUNKS_PER_WORKER = 8  # enough that the others have work while the oldest is late
_RETRIES = 20  # of a chunk whose worker dies

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
LOCAL_ENVIRONMENT = _NO_REPORTS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray on loopback
    # Even with reports off, a new Ray asks the clouds' metadata services where it is. With a proxy that is no
    # address, those requests fail before they are sent.
    "http_proxy": "none://",
    "no_proxy": "127.0.0.1,localhost",
}

# In a worker, the model that it last fetched, by its reference.
_fetched: dict[Any, Model] = {}


def score_on_ray(address: str, model: Model, work: Work, chunks: Iterable[Chunk]) -> Scored:
    """Scores chunks on Ray's workers, each of which has `model.threads` CPUs."""
    with _connected(address) as ray:
        cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        if 0 < max(cpus) < model.threads:
            raise OctavoError(
                f"no node of the cluster has the {model.threads} CPUs that --threads asks for each worker"
            )
        shipped = {"reference": ray.put(model), "work": work, "version": __version__}
        task = ray.remote(num_cpus=model.threads, max_retries=_RETRIES)(_score_block)
        chunks, running = iter(chunks), deque[tuple[list[Row], Any]]()
        while True:
            workers = max(1, int(ray.cluster_resources().get("CPU", 1)) // model.threads)
            for chunk in itertools.islice(chunks, max(0, _CHUNKS_PER_WORKER * workers - len(running))):
                running.append((chunk.rows, task.remote(chunk.items, shipped)))
            if not running:
                return
            for _ in range(min(workers, len(running))):
                rows, results = running.popleft()
                yield rows, journal.unpack(ray.get(results))


def _score_block(items: Sequence[Any], shipped: Mapping[str, Any]) -> bytes:
    import ray

    if shipped["version"] != __version__:
        raise OctavoError(f"a worker has Octavo {__version__}, and the job has {shipped['version']}")
    if shipped["reference"] not in _fetched:
        _fetched.clear()
        _fetched[shipped["reference"]] = ray.get(shipped["reference"])
    return journal.pack(shipped["work"].score(_fetched[shipped["reference"]], items))


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.update(LOCAL_ENVIRONMENT if address == LOCAL else _NO_REPORTS)
    try:
        import ray
    except ImportError as error:
        raise missing_extra("--ray", "ray", error) from error
    local_options = {"include_dashboard": False} if address == LOCAL else {}
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local_options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            reason = first_line(error)
            if reason.endswith(":"):  # the server's traceback follows, and ends with the cause
                reason += f" {str(error).strip().splitlines()[-1]}"
            raise OctavoError(f"cannot join Ray at {address}: {reason}") from error
        yield ray
    except (ray.exceptions.RayError, ConnectionError) as error:
        cause = getattr(error, "cause", None) or error
        raise OctavoError(
            f"Ray could not finish the job: {first_line(cause)}. Every node needs this version of Octavo."
        ) from error
    finally:
        ray.shutdown()
