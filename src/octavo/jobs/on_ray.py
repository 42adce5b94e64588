"""Scores a job's chunks on Ray Data.

Only the scoring moves. This process still reads, journals and writes, so the output is the local one, and the
workers need no shared disk. Chunks go out in rounds, which bounds memory, and Ray runs a lost one again.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from octavo.errors import OctavoError, first_line, missing_extra
from octavo.jobs import journal
from octavo.jobs.job import Scored
from octavo.jobs.scoring import Chunk, score
from octavo.model import Model
from octavo.support.version import __version__

LOCAL = "local"
_CHUNKS_PER_WORKER = 16  # in a round, at whose end the workers wait for the slowest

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


def score_on_ray(address: str, model: Model, options: Mapping[str, Any], chunks: Iterable[Chunk]) -> Scored:
    """Scores chunks on Ray's workers, each of which has `model.threads` CPUs."""
    with _connected(address) as ray:
        import pyarrow

        cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        if 0 < max(cpus) < model.threads:
            raise OctavoError(
                f"no node of the cluster has the {model.threads} CPUs that --threads asks for each worker"
            )
        shipped = {"reference": ray.put(model), "options": dict(options), "version": __version__}
        chunks = iter(chunks)
        while True:
            workers = max(1, int(ray.cluster_resources().get("CPU", 1)) // model.threads)
            waiting = dict(enumerate(itertools.islice(chunks, _CHUNKS_PER_WORKER * workers)))
            if not waiting:
                return
            blocks = [
                pyarrow.table({"index": [index], "data": [pickle.dumps(chunk.items)]})
                for index, chunk in waiting.items()
            ]
            scored = ray.data.from_arrow(blocks).map_batches(
                _score_block,
                batch_size=None,
                batch_format="pyarrow",
                fn_kwargs={"shipped": shipped},
                num_cpus=model.threads,
            )
            early: dict[int, bytes] = {}
            for block in scored.iter_batches(batch_size=None, batch_format="pyarrow"):
                early.update(zip(block["index"].to_pylist(), block["data"].to_pylist(), strict=True))
                while (first := next(iter(waiting), None)) in early:
                    yield waiting.pop(first).rows, journal.unpack(early.pop(first))
            if waiting:
                raise OctavoError(f"Ray gave no result for {len(waiting)} chunks. Run the command again to resume.")


def _score_block(block: Any, shipped: Mapping[str, Any]) -> Any:
    import pyarrow
    import ray

    if shipped["version"] != __version__:
        raise OctavoError(f"a worker has Octavo {__version__}, and the job has {shipped['version']}")
    if shipped["reference"] not in _fetched:
        _fetched.clear()
        _fetched[shipped["reference"]] = ray.get(shipped["reference"])
    model = _fetched[shipped["reference"]]
    results = [journal.pack(score(model, pickle.loads(data), shipped["options"])) for data in block["data"].to_pylist()]
    return pyarrow.table({"index": block["index"], "data": results})


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.update(LOCAL_ENVIRONMENT if address == LOCAL else _NO_REPORTS)
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise missing_extra("--ray", "ray", error) from error
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    local_options = {"include_dashboard": False} if address == LOCAL else {}
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local_options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise OctavoError(f"cannot join Ray at {address}: {first_line(error)}") from error
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        raise OctavoError(
            f"Ray could not finish the job: {first_line(cause)}. Every node needs this version of Octavo."
        ) from error
    finally:
        ray.shutdown()
