"""Holds a model's packed weights once, for all its entries and plans."""

from __future__ import annotations

import copy
import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from octavo import _core
from octavo.formats import Codes
from octavo.graph.ir import Array
from octavo.runtime.lowering.packed_cache import Packed, PackedCache
from octavo.runtime.lowering.tuning import kept_tuning
from octavo.runtime.workers import share_jobs
from octavo.support.cache import MappedFile

_MOST_PACKERS = 4  # each fills its own huge pages
_VALUES_PER_PACKER = 8 << 20
_LEAST_TUNED_VALUES = 8 << 20  # a smaller model starts in less time than tuning takes


class Matrix(NamedTuple):
    """A weight matrix before packing, as `Matrix` in native/kernels/api.h."""

    format: str
    values: Array
    scales: Array | None
    depth: int
    zero_points: Array | None = None


class Order(NamedTuple):
    """An order for one key's matrices: how to get them, should they need packing, and how many weights they have."""

    matrices: Callable[[], Iterable[Matrix]]
    size: int


class WeightStore:
    """Packed weights by key, for one instruction set. They lie in private memory, until `share_through_cache`.

    Only then is there a place to keep `tuning`, so only then does it leave its defaults.
    """

    def __init__(self, isa: str) -> None:
        self.isa, self.tuning = isa, _core.Tuning()
        self.packed: Packed = {}
        self._files: list[MappedFile] = []  # all that the model's plans read from the cache
        self._cache: PackedCache | None = None
        self._copy: MappedFile | None = None
        self._names: dict[int, tuple[str, Array | Codes]] = {}  # by id; holding a constant keeps its id unique
        self._packing = threading.Lock()

    def share_through_cache(self, checksum: str, pool: Mapping[str, Array | Codes], copy: MappedFile) -> None:
        """Uses the cache, given the model file's checksum, its constants by name, and the cache's copy of it."""
        self._cache, self._copy = PackedCache(checksum, self.isa, self._files), copy
        self._names = {id(constant): (name, constant) for name, constant in pool.items()}
        self._files.append(copy)

    def fork(self) -> WeightStore:
        """A store that shares what this one has packed, and keeps what it packs later to itself."""
        forked = copy.copy(self)
        forked._names = dict(self._names)
        return forked

    def name_of(self, constant: Array | Codes) -> str:
        """What stands for a constant in a key. With a cache, it means the same values in every process."""
        if id(constant) not in self._names:
            data = constant.data if isinstance(constant, Codes) else constant
            identity = hashlib.sha256(np.ascontiguousarray(data).data).hexdigest() if self._cache else id(constant)
            self._names[id(constant)] = f"<{identity} {constant.shape}>", constant
        return self._names[id(constant)][0]

    def fill(self, orders: Mapping[str, Order], threads: int) -> None:
        """Makes sure that each of these keys is in `packed`."""
        with self._packing:
            if self._cache and (missing := orders.keys() - self.packed.keys()):
                self.packed = self._cache.find(missing) | self.packed
            if self._cache and sum(order.size for order in orders.values()) >= _LEAST_TUNED_VALUES:
                self.tuning = kept_tuning(self.isa, threads)
            if new := {key: order for key, order in orders.items() if key not in self.packed}:
                private = self._pack(new, threads)
                self.check_files()  # or weights from a damaged copy would be kept for good
                self.packed = private | (self._cache.add(private) if self._cache else {}) | self.packed
            if self._copy:
                self._copy.release_pages()

    def check_files(self) -> None:
        """Raises if a cache file that the model reads has been overwritten in place."""
        for file in self._files:
            file.check_unchanged()

    def _pack(self, orders: Mapping[str, Order], threads: int) -> Packed:
        """Packs these matrices on several threads, since that is the largest part of lowering."""
        size, packed = sum(order.size for order in orders.values()), Packed()
        packers = [
            _core.WeightPacker(self.isa) for _ in range(min(threads, _MOST_PACKERS, 1 + size // _VALUES_PER_PACKER))
        ]

        def pack(key: str, worker: int) -> None:
            packed[key] = [
                packers[worker].pack(format, np.ascontiguousarray(values).view(np.uint8), scales, depth, zero_points)
                for format, values, scales, depth, zero_points in orders[key].matrices()
            ]

        share_jobs(orders, pack, len(packers))
        return packed
