"""Each peer's int8 model, built and run the way that its own manual recommends. One runtime to a file."""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings

from benchmarks.peers import c_translate, llama, onnx_runtime, open_vino, pytorch
from benchmarks.peers.peer import Peer
from benchmarks.peers.source import Source

REFERENCE = pytorch.FLOAT.name
PEERS = {
    peer.name: peer
    for peer in (
        pytorch.FLOAT,
        pytorch.INT8,
        onnx_runtime.STATIC,
        onnx_runtime.DYNAMIC,
        open_vino.FLOAT32,
        open_vino.BFLOAT16,
        c_translate.INT8,
        llama.Q8_0,
    )
}


def build_peer(peer: Peer, source: Source) -> None:
    """Builds what the cache lacks, which takes up to a few minutes."""
    source.folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        peer.build(source)


def build_peers(source: Source) -> tuple[list[str], dict[str, str]]:
    """The peers that are ready to run the model, and why each other one is not."""
    ready, absent = [], {}
    for name, peer in PEERS.items():
        if not peer.exists_here():
            continue
        if reason := peer.lacks(source):
            absent[name] = reason
            continue
        try:
            build_peer(peer, source)
            ready.append(name)
        except Exception as error:
            traceback.print_exc()
            absent[name] = f"it failed to build, with {type(error).__name__}"
    return ready, absent
