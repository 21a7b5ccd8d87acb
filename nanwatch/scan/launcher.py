"""Launches kernel.cu on device addresses. It knows no framework, so the benchmark can drive it from PyTorch."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import struct
from collections import Counter
from ctypes import c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ..core.arrays import Counts
from . import driver
from .readings import WIDTHS

# These mirror kernel.cu.
_THREADS, _BLOCK_BYTES = 256, 32768
_FEW, _MANY = 8, 168
_GUARDED, _FLAG_BITS = 4, 3
_SLOT_WORDS, _SLOT_BYTES = 5, 40
_MAX_RANK = 9
_ENTRY = np.dtype([("address", "u8"), ("meta", "u8"), ("end_block", "u4"), ("slot", "u4")])

_GUARDED_BLOCKS = 128  # a guarded entry is nearly always skipped, so it gets few blocks to start
_BLOCKS_FOR_A_COPY = 4
_FIRST_CAPACITY = 4096
_FLAG_BYTES = 8
_NOT_READY = 600
_EVENT_DISABLE_TIMING = 2

tally: Counter[str] = Counter()  # "launches" and "waits", for tests and the benchmark


@functools.lru_cache(maxsize=None)
def _kernels(index: int) -> dict[str, c_void_p]:
    with driver.context(index):
        module = driver.fetch(c_void_p, "cuModuleLoadData", Path(__file__).with_name("kernel.ptx").read_bytes())
        names = ("scan_few", "scan_many", "scan_strided", "gather", "finish", "copy_if")
        return {
            name: driver.fetch(c_void_p, "cuModuleGetFunction", module, f"nanwatch_{name}".encode()) for name in names
        }


@functools.lru_cache(maxsize=None)
def _packer(entries: int) -> Callable[..., None]:
    return struct.Struct("=QQ" + "QQII" * entries).pack_into


_pack_one = _packer(1)


def _pack(metas: Sequence[int], blocks: Sequence[int], slots: Sequence[int]) -> np.ndarray:
    """A table of entries that lacks only the addresses, so that it can be kept from step to step."""
    table = np.zeros(len(metas), _ENTRY)
    table["meta"], table["slot"] = metas, slots
    for start in range(0, len(table), _MANY):
        table["end_block"][start : start + _MANY] = np.cumsum(blocks[start : start + _MANY])
    return table


def pack_scans(sizes: Sequence[int], kinds: Sequence[int]) -> np.ndarray:
    """Sizes are in bytes."""
    metas = [size // WIDTHS[kind] << _FLAG_BITS | kind for size, kind in zip(sizes, kinds)]
    return _pack(metas, [-(-size // _BLOCK_BYTES) for size in sizes], range(len(sizes)))


def pack_copies(sizes: Sequence[int]) -> np.ndarray:
    """For `gather`, which puts the pieces one after the other."""
    return _pack(sizes, [-(-size // 4096) for size in sizes], [0, *itertools.accumulate(sizes[:-1])])


class Target(NamedTuple):
    """Where launches go. The compiled core reads this by position."""

    slots: int  # their address
    capacity: int
    stream: int
    mirror: int  # the address of their copy on the host


class Launcher:
    """Queues scans, launches them in batches, and keeps their results on the device until they are collected.

    While `may_remember()`, whoever changes the stream calls `leave_stream` first.
    """

    def __init__(self, index: int, stream: Callable[[], int], may_remember: Callable[[], bool] = bool) -> None:
        self._index, self._current_stream, self._may_remember = index, stream, may_remember
        self.target: Target | None = None
        self._last_stream = 0
        self.elsewhere: list[c_void_p] = []  # events behind the scans on streams that are no longer current
        self._kernels = _kernels(index)
        self._launch_kernel = driver.library().cuLaunchKernel
        self._parameters = ctypes.create_string_buffer(4096)
        self._addresses = np.frombuffer(memoryview(self._parameters), _ENTRY, _MANY, 16)["address"]
        self._pointers = (c_void_p * 1)(ctypes.addressof(self._parameters))
        self._queue: list[int] = []
        self._blocks = 0
        self._slots = self._mirror = self._capacity = self._requested = 0
        with driver.context(index):
            self._finished = driver.fetch(c_void_p, "cuEventCreate", _EVENT_DISABLE_TIMING)
            self._flag = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(_FLAG_BYTES)).value
            driver.call("cuMemsetD8_v2", c_uint64(self._flag), 0, c_size_t(_FLAG_BYTES))  # kernels set its lower half
        self._grow(_FIRST_CAPACITY)

    def entry_points(self) -> tuple[int, ...]:
        """What the compiled core needs to launch by itself, in the order of native/queue.h."""
        names = ("cuLaunchKernel", "cuPointerGetAttribute", "cuEventRecord", "cuEventQuery", "cuEventSynchronize")
        functions = [ctypes.cast(getattr(driver.library(), name), c_void_p) for name in names]
        kernels = [self._kernels[name] for name in ("scan_few", "scan_many", "finish")]
        return (self._index, *(each.value or 0 for each in (*functions, *kernels, self._finished)), self._flag)

    def retarget(self, slots: int = 0) -> Target:
        """Make room for so many slots, and look up the stream."""
        if slots + 1 >= self._capacity:
            self._grow(2 * slots + 2)
        stream = self._current_stream()
        if stream != self._last_stream:  # the slots may have been cleared on that one
            self._call("cuStreamWaitEvent", c_void_p(stream), self._finished, 0)
            self._last_stream = stream
        target = Target(self._slots, self._capacity, stream, self._mirror)
        self.target = target if self._may_remember() else None
        return target

    def _stream(self) -> c_void_p:
        return c_void_p((self.target or self.retarget()).stream)

    def add(self, slot: int, address: int, elements: int, kind: int, guarded: bool = False) -> None:
        """Queue a dense run of elements. A guarded one is read only if an earlier launch found slot + 1 non-finite."""
        if slot + 1 >= self._capacity:
            self._grow(2 * slot + 2)
        blocks = (elements * WIDTHS[kind] + _BLOCK_BYTES - 1) // _BLOCK_BYTES
        if guarded:
            blocks, kind = min(blocks, _GUARDED_BLOCKS), kind | _GUARDED
        self._blocks += blocks
        queue = self._queue
        queue += (address, elements << _FLAG_BITS | kind, self._blocks, slot)
        if len(queue) == 4 * _MANY:
            self.flush()

    def scan(self, slot: int, address: int, elements: int, kind: int) -> None:
        """`add` and `flush` in one."""
        if self._queue or slot + 1 >= self._capacity:
            self.add(slot, address, elements, kind)
            self.flush()
        else:
            blocks = (elements * WIDTHS[kind] + _BLOCK_BYTES - 1) // _BLOCK_BYTES
            _pack_one(self._parameters, 0, self._slots, 1, address, elements << _FLAG_BITS | kind, blocks, slot)
            self._launch("scan_few", blocks)

    def flush(self) -> None:
        queue = self._queue
        entries = len(queue) >> 2
        if entries:
            blocks, self._blocks, self._queue = self._blocks, 0, []
            _packer(entries)(self._parameters, 0, self._slots, entries, *queue)
            self._launch("scan_few" if entries <= _FEW else "scan_many", blocks)

    def scan_strided(self, slot: int, address: int, shape: Sequence[int], strides: Sequence[int], kind: int) -> None:
        if slot + 1 >= self._capacity:
            self._grow(2 * slot + 2)
        elements, padding = math.prod(shape), [0] * (_MAX_RANK - len(shape))
        head = (self._slots + slot * _SLOT_BYTES, address, kind, elements, len(shape))
        struct.pack_into("=5Q18q", self._parameters, 0, *head, *shape, *padding, *strides, *padding)
        self._launch("scan_strided", min(-(-elements // _THREADS), 4096))

    def scan_table(self, table: np.ndarray, addresses: Sequence[int], first_slot: int) -> None:
        """Launch what `pack_scans` packed, with its slots counted from `first_slot`."""
        if first_slot + len(table) >= self._capacity:
            self._grow(2 * (first_slot + len(table)))
        self._launch_table("scan_many", table, addresses, self._slots + first_slot * _SLOT_BYTES)

    def gather(self, table: np.ndarray, addresses: Sequence[int], target: int) -> None:
        self._launch_table("gather", table, addresses, target)

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(size), self._stream())

    def copy_flag(self, target: int) -> None:
        """Whether the last `request` found a guarded slot bad, as an int64."""
        self.copy(target, self._flag, _FLAG_BYTES)

    def copy_if_bad(self, copies: np.ndarray) -> None:
        """Each row is from, to and bytes. The device copies only if the last `request` found a guarded slot bad."""
        for start in range(0, len(copies), _MANY):
            part = copies[start : start + _MANY]
            struct.pack_into(f"=QQ{part.nbytes}s", self._parameters, 0, self._flag, len(part), part.tobytes())
            self._launch("copy_if", _BLOCKS_FOR_A_COPY * len(part))

    def _launch_table(self, kernel: str, table: np.ndarray, addresses: Sequence[int], target: int) -> None:
        for start in range(0, len(table), _MANY):
            part = table[start : start + _MANY]
            count = len(part)
            struct.pack_into(f"=QQ{part.nbytes}s", self._parameters, 0, target, count, part.tobytes())
            self._addresses[:count] = addresses[start : start + count]
            self._launch(kernel, part.item(-1)[2])

    def request(self, slots: int, guard_from: int = 0) -> None:
        """Start to bring the first `slots` results to the host, and clear them on the device."""
        self.flush()
        if slots >= self._capacity:
            self._grow(2 * slots)
        self.join_streams()
        struct.pack_into("=5Q", self._parameters, 0, self._slots, self._mirror, slots, guard_from, self._flag)
        self._launch("finish", 1)
        self.mark_end()
        self._requested = slots

    def join_streams(self) -> None:
        while self.elsewhere:
            event = self.elsewhere.pop()
            self._call("cuStreamWaitEvent", self._stream(), event, 0)
            self._call("cuEventDestroy_v2", event)

    def mark_end(self) -> None:
        self._call("cuEventRecord", self._finished, self._stream())

    def leave_stream(self, has_scans: bool) -> None:
        """The current stream is about to change, and may then be destroyed. An event marks how far its scans go."""
        if self.target is not None and has_scans:
            with driver.context(self._index):
                event = driver.fetch(c_void_p, "cuEventCreate", _EVENT_DISABLE_TIMING)
            self._call("cuEventRecord", event, self._stream())
            self.elsewhere.append(event)
        self.target = None

    def ready(self) -> bool:
        return driver.library().cuEventQuery(self._finished) != _NOT_READY

    def wait(self) -> None:
        """For the last request. This is the only wait for the device."""
        if not self.ready():
            tally["waits"] += 1
        self._call("cuEventSynchronize", self._finished)

    def collect(self) -> tuple[list[float], list[float], dict[int, Counts]]:
        """The peaks, scalars and bad counts that `request` asked for."""
        self.wait()
        end = self._requested * _SLOT_WORDS
        nan, posinf, neginf = (self._counts[word:end:_SLOT_WORDS].tolist() for word in range(3))
        bad = {}
        if any(nan) or any(posinf) or any(neginf):
            bad = {slot: Counts(*counts) for slot, counts in enumerate(zip(nan, posinf, neginf)) if any(counts)}
        return self._reals[3:end:_SLOT_WORDS].tolist(), self._reals[4:end:_SLOT_WORDS].tolist(), bad

    def _launch(self, name: str, blocks: int) -> None:
        tally["launches"] += 1
        kernel = self._kernels[name]
        if self._launch_kernel(kernel, blocks, 1, 1, _THREADS, 1, 1, 0, self._stream(), self._pointers, None):
            self.launch_in_context(kernel.value or 0, blocks, ctypes.addressof(self._pointers))

    def launch_in_context(self, kernel: int, blocks: int, parameters: int) -> None:
        """A launch has failed, most likely because this thread has not entered the device's context."""
        grid = (blocks, 1, 1, _THREADS, 1, 1, 0)
        with driver.context(self._index):
            driver.call("cuLaunchKernel", c_void_p(kernel), *grid, self._stream(), c_void_p(parameters), None)

    def _call(self, name: str, *args: Any) -> None:
        """The device's context is nearly always the current one already; entering it would cost two more calls."""
        if getattr(driver.library(), name)(*args):
            with driver.context(self._index):
                driver.call(name, *args)

    def _grow(self, capacity: int) -> None:
        with driver.context(self._index):
            size = c_size_t(capacity * _SLOT_BYTES)
            slots = driver.fetch(c_uint64, "cuMemAlloc_v2", size)
            mirror = driver.fetch(c_void_p, "cuMemAllocHost_v2", size)
            stream = c_void_p(self._current_stream())
            driver.call("cuMemsetD8Async", slots, 0, size, stream)
            driver.call("cuEventRecord", self._finished, stream)
            self._last_stream, self.target = stream.value or 0, None
            if self._slots:
                driver.call("cuCtxSynchronize")
                used = c_size_t(self._capacity * _SLOT_BYTES)
                driver.call("cuMemcpyDtoDAsync_v2", slots, c_uint64(self._slots), used, stream)
                driver.call("cuStreamSynchronize", stream)
                driver.call("cuMemFree_v2", c_uint64(self._slots))
                driver.call("cuMemFreeHost", c_void_p(self._mirror))
        self._slots, self._mirror, self._capacity = slots.value, mirror.value, capacity
        memory = memoryview((ctypes.c_char * size.value).from_address(self._mirror)).cast("B")
        self._counts = memory.cast("Q")
        self._reals: Any = memory.cast("d")
