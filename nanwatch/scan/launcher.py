"""Launches the kernels of kernel.cu on device addresses.

It knows nothing of Paddle. kernel.cu has its own words for two things: a tensor's result is a `Slot`, and an entry that
the next tensor covers is `GUARDED`.
"""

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
_KERNEL_NAMES = ("scan_few", "scan_many", "scan_strided", "gather", "finish", "copy_if")
_THREADS = 256  # in a block
_BLOCK_BYTES = 32768  # a block of a scan reads this much at a time
_FEW = 8  # the most entries that "scan_few" takes
_MANY = 168  # the most entries that any other kernel takes
_COVERED = 4  # a flag beside the kind, in an entry's `meta`
_FLAG_BITS = 3  # `meta` has the number of elements above these bits
_MAX_RANK = 9
_ENTRY = np.dtype([("address", "u8"), ("meta", "u8"), ("end_block", "u4"), ("index", "u4")])
_ENTRY_FORMAT = "QQII"
_ENTRY_FIELDS = 4
_END_BLOCK_FIELD = 2
_HEADER_FORMAT = "=QQ"  # a table begins with an address and the number of its entries
_HEADER_BYTES = 16

# The 8-byte words of one result, as in kernel.cu.
_NAN_WORD = 0
_POSINF_WORD = 1
_NEGINF_WORD = 2
_PEAK_WORD = 3
_SCALAR_WORD = 4
_RESULT_WORDS = 5
_RESULT_BYTES = 40

_COVERED_BLOCKS = 128  # a covered entry is nearly always skipped, so few blocks are started for it
_MAX_STRIDED_BLOCKS = 4096
_GATHER_BLOCK_BYTES = 4096
_BLOCKS_FOR_A_COPY = 4
_FIRST_CAPACITY = 4096  # results
_PARAMETER_BYTES = 4096  # the most that CUDA lets a kernel take
_FLAG_BYTES = 8

# The driver's own numbers.
_NOT_READY = 600
_EVENT_DISABLE_TIMING = 2

counters: Counter[str] = Counter()  # of "launches" and "waits", for the tests and the benchmark


@functools.lru_cache(maxsize=None)
def _load_kernels(device: int) -> dict[str, c_void_p]:
    """Load kernel.ptx on a device, and return its kernels by name."""
    kernels = {}
    with driver.context(device):
        ptx = Path(__file__).with_name("kernel.ptx").read_bytes()
        module = driver.fetch(c_void_p, "cuModuleLoadData", ptx)
        for name in _KERNEL_NAMES:
            kernels[name] = driver.fetch(c_void_p, "cuModuleGetFunction", module, f"nanwatch_{name}".encode())
    return kernels


@functools.lru_cache(maxsize=None)
def _table_packer(entries: int) -> Callable[..., None]:
    """Return the function that writes a table with this many entries into a buffer."""
    return struct.Struct(_HEADER_FORMAT + _ENTRY_FORMAT * entries).pack_into


_pack_table_of_one = _table_packer(1)


def _divide_rounding_up(amount: int, unit: int) -> int:
    return (amount + unit - 1) // unit


def _number_in(pointer: c_void_p) -> int:
    """Return the pointer's address. ctypes gives None for a null pointer."""
    if pointer.value is None:
        return 0
    return pointer.value


def _pack(metas: Sequence[int], blocks: Sequence[int], indices: Sequence[int]) -> np.ndarray:
    """Build a table of entries that lacks only the addresses, so that it can be kept from step to step."""
    table = np.zeros(len(metas), _ENTRY)
    table["meta"] = metas
    table["index"] = indices
    for start in range(0, len(table), _MANY):  # each launch counts its blocks from 0
        end = start + _MANY
        table["end_block"][start:end] = np.cumsum(blocks[start:end])
    return table


def pack_scans(sizes: Sequence[int], kinds: Sequence[int]) -> np.ndarray:
    """Build the table for `Launcher.scan_table`. The sizes are in bytes."""
    metas = []
    for size, kind in zip(sizes, kinds):
        elements = size // WIDTHS[kind]
        metas.append((elements << _FLAG_BITS) | kind)
    blocks = [_divide_rounding_up(size, _BLOCK_BYTES) for size in sizes]
    return _pack(metas, blocks, range(len(sizes)))


def pack_copies(sizes: Sequence[int]) -> np.ndarray:
    """Build the table for `Launcher.gather`. That kernel reads a size from `meta`, and an offset from `index`."""
    blocks = [_divide_rounding_up(size, _GATHER_BLOCK_BYTES) for size in sizes]
    offsets = [0, *itertools.accumulate(sizes[:-1])]
    return _pack(sizes, blocks, offsets)


class LaunchTarget(NamedTuple):
    """Says where launches go. The compiled core reads the fields by position."""

    results: int  # their address on the device
    capacity: int
    stream: int
    mirror: int  # the address of their copy on the host


class Launcher:
    """Queues scans, launches them in batches, and keeps their results on the device until they are collected.

    `stream` returns the current stream. The launcher remembers its answer while `may_remember()` is true, so whoever
    changes the stream in that time must call `leave_stream` first.
    """

    def __init__(self, device: int, stream: Callable[[], int], may_remember: Callable[[], bool] = bool) -> None:
        self.target: LaunchTarget | None = None  # None if it must be looked up again
        self.other_stream_events: list[c_void_p] = []  # each marks the end of the scans on a stream that was left
        self._device = device
        self._current_stream = stream
        self._may_remember = may_remember
        self._last_stream = 0
        self._kernels = _load_kernels(device)
        self._launch_kernel = driver.library().cuLaunchKernel

        # Each kernel takes one parameter, which is packed into this buffer.
        self._parameters = ctypes.create_string_buffer(_PARAMETER_BYTES)
        self._parameter_pointers = (c_void_p * 1)(ctypes.addressof(self._parameters))
        entries = np.frombuffer(memoryview(self._parameters), _ENTRY, _MANY, _HEADER_BYTES)
        self._entry_addresses = entries["address"]

        self._queue: list[int] = []  # the fields of the entries that wait for a launch, one after the other
        self._queued_blocks = 0
        self._results = 0  # their address on the device
        self._mirror = 0  # the address of their copy on the host
        self._capacity = 0
        self._requested = 0  # how many results the last request asked for
        with driver.context(device):
            self._finished = driver.fetch(c_void_p, "cuEventCreate", _EVENT_DISABLE_TIMING)
            self._flag = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(_FLAG_BYTES)).value
            # The kernels write only the lower half of the flag.
            driver.call("cuMemsetD8_v2", c_uint64(self._flag), 0, c_size_t(_FLAG_BYTES))
        self._grow(_FIRST_CAPACITY)

    def entry_points(self) -> tuple[int, ...]:
        """Return what the compiled core needs to launch by itself, in the order of `EntryPoints` in native/queue.h."""
        cuda = driver.library()
        pointers = [
            ctypes.cast(cuda.cuLaunchKernel, c_void_p),
            ctypes.cast(cuda.cuPointerGetAttributes, c_void_p),
            ctypes.cast(cuda.cuEventRecord, c_void_p),
            ctypes.cast(cuda.cuEventQuery, c_void_p),
            ctypes.cast(cuda.cuEventSynchronize, c_void_p),
            self._kernels["scan_few"],
            self._kernels["scan_many"],
            self._kernels["finish"],
            self._finished,
        ]
        addresses = [_number_in(pointer) for pointer in pointers]
        return (self._device, *addresses, self._flag)

    def retarget(self, count: int = 0) -> LaunchTarget:
        """Make room for `count` results, and look up the current stream."""
        if count + 1 >= self._capacity:
            self._grow(2 * (count + 1))
        stream = self._current_stream()
        if stream != self._last_stream:  # the results may have been cleared on the last stream
            self._call("cuStreamWaitEvent", c_void_p(stream), self._finished, 0)
            self._last_stream = stream
        target = LaunchTarget(self._results, self._capacity, stream, self._mirror)
        if self._may_remember():
            self.target = target
        else:
            self.target = None
        return target

    def _stream(self) -> c_void_p:
        target = self.target
        if target is None:
            target = self.retarget()
        return c_void_p(target.stream)

    def add(self, index: int, address: int, elements: int, kind: int, is_covered: bool = False) -> None:
        """Queue the scan of contiguous elements.

        If they are covered, the GPU reads them only if an earlier launch found the tensor at `index + 1` non-finite.
        """
        if index + 1 >= self._capacity:
            self._grow(2 * (index + 1))
        blocks = (elements * WIDTHS[kind] + _BLOCK_BYTES - 1) // _BLOCK_BYTES
        meta = (elements << _FLAG_BITS) | kind
        if is_covered:
            blocks = min(blocks, _COVERED_BLOCKS)
            meta |= _COVERED
        self._queued_blocks += blocks
        self._queue += (address, meta, self._queued_blocks, index)
        if len(self._queue) == _ENTRY_FIELDS * _MANY:
            self.flush()

    def scan(self, index: int, address: int, elements: int, kind: int) -> None:
        """Launch the scan of contiguous elements now. This is a faster way to `add` and then `flush`."""
        if self._queue or index + 1 >= self._capacity:
            self.add(index, address, elements, kind)
            self.flush()
            return
        blocks = (elements * WIDTHS[kind] + _BLOCK_BYTES - 1) // _BLOCK_BYTES
        meta = (elements << _FLAG_BITS) | kind
        _pack_table_of_one(self._parameters, 0, self._results, 1, address, meta, blocks, index)
        self._launch("scan_few", blocks)

    def flush(self) -> None:
        """Launch the queued scans."""
        fields = self._queue
        if not fields:
            return
        blocks = self._queued_blocks
        self._queue = []
        self._queued_blocks = 0
        entries = len(fields) // _ENTRY_FIELDS
        pack_table = _table_packer(entries)
        pack_table(self._parameters, 0, self._results, entries, *fields)
        if entries <= _FEW:
            self._launch("scan_few", blocks)
        else:
            self._launch("scan_many", blocks)

    def scan_strided(self, index: int, address: int, shape: Sequence[int], strides: Sequence[int], kind: int) -> None:
        """Launch the scan of a view that is not contiguous. The strides are in elements."""
        if index + 1 >= self._capacity:
            self._grow(2 * (index + 1))
        elements = math.prod(shape)
        result = self._results + index * _RESULT_BYTES
        head = (result, address, kind, elements, len(shape))
        padding = [0] * (_MAX_RANK - len(shape))
        struct.pack_into("=5Q18q", self._parameters, 0, *head, *shape, *padding, *strides, *padding)
        blocks = min(_divide_rounding_up(elements, _THREADS), _MAX_STRIDED_BLOCKS)
        self._launch("scan_strided", blocks)

    def scan_table(self, table: np.ndarray, addresses: Sequence[int], first_index: int) -> None:
        """Launch the scans of a table from `pack_scans`. Their results are numbered from `first_index`."""
        end_index = first_index + len(table)
        if end_index >= self._capacity:
            self._grow(2 * end_index)
        self._launch_table("scan_many", table, addresses, self._results + first_index * _RESULT_BYTES)

    def gather(self, table: np.ndarray, addresses: Sequence[int], destination: int) -> None:
        """Copy the tensors of a table from `pack_copies` end to end into one block."""
        self._launch_table("gather", table, addresses, destination)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Queue a copy of `size` bytes on the device."""
        self._call("cuMemcpyDtoDAsync_v2", c_uint64(destination), c_uint64(source), c_size_t(size), self._stream())

    def copy_flag(self, destination: int) -> None:
        """Queue a copy of the flag, an int64 that says whether the last `request` found a non-finite value."""
        self.copy(destination, self._flag, _FLAG_BYTES)

    def copy_if_bad(self, copies: np.ndarray) -> None:
        """Queue copies that the GPU makes only if the flag is set. A row has the source, destination and size."""
        for start in range(0, len(copies), _MANY):
            rows = copies[start : start + _MANY]
            self._pack_rows(self._flag, rows)
            self._launch("copy_if", _BLOCKS_FOR_A_COPY * len(rows))

    def _pack_rows(self, address: int, rows: np.ndarray) -> None:
        """Write a table's header and its rows into the parameters."""
        struct.pack_into(f"{_HEADER_FORMAT}{rows.nbytes}s", self._parameters, 0, address, len(rows), rows.tobytes())

    def _launch_table(self, kernel: str, table: np.ndarray, addresses: Sequence[int], destination: int) -> None:
        """Fill in the table's addresses, and launch it in parts that fit into a kernel's parameters."""
        for start in range(0, len(table), _MANY):
            rows = table[start : start + _MANY]
            count = len(rows)
            self._pack_rows(destination, rows)
            self._entry_addresses[:count] = addresses[start : start + count]
            last_entry = rows.item(-1)
            self._launch(kernel, last_entry[_END_BLOCK_FIELD])

    def request(self, count: int, flag_from: int = 0) -> None:
        """Start to bring the first `count` results to the host, and clear them on the device.

        The flag then says whether any result from index `flag_from` on is non-finite.
        """
        self.flush()
        if count >= self._capacity:
            self._grow(2 * count)
        self.join_streams()
        struct.pack_into("=5Q", self._parameters, 0, self._results, self._mirror, count, flag_from, self._flag)
        self._launch("finish", 1)
        self.mark_end()
        self._requested = count

    def join_streams(self) -> None:
        """Make the current stream wait for the scans on the streams that were left."""
        while self.other_stream_events:
            event = self.other_stream_events.pop()
            self._call("cuStreamWaitEvent", self._stream(), event, 0)
            self._call("cuEventDestroy_v2", event)

    def mark_end(self) -> None:
        """Record the event that `ready` and `wait` look at."""
        self._call("cuEventRecord", self._finished, self._stream())

    def leave_stream(self, has_scans: bool) -> None:
        """Forget the current stream, which is about to change.

        The stream may then be destroyed, so an event marks how far its scans go.
        """
        if self.target is not None and has_scans:
            with driver.context(self._device):
                event = driver.fetch(c_void_p, "cuEventCreate", _EVENT_DISABLE_TIMING)
            self._call("cuEventRecord", event, self._stream())
            self.other_stream_events.append(event)
        self.target = None

    def ready(self) -> bool:
        """Return whether the results of the last request have arrived."""
        return driver.library().cuEventQuery(self._finished) != _NOT_READY

    def wait(self) -> None:
        """Wait for the results of the last request. This is the only wait for the device."""
        if not self.ready():
            counters["waits"] += 1
        self._call("cuEventSynchronize", self._finished)

    def collect(self) -> tuple[list[float], list[float], dict[int, Counts]]:
        """Wait for the last request, and return its peaks, scalars and bad counts."""
        self.wait()
        end = self._requested * _RESULT_WORDS
        nan = self._mirror_integers[_NAN_WORD:end:_RESULT_WORDS].tolist()
        posinf = self._mirror_integers[_POSINF_WORD:end:_RESULT_WORDS].tolist()
        neginf = self._mirror_integers[_NEGINF_WORD:end:_RESULT_WORDS].tolist()
        bad = {}
        if any(nan) or any(posinf) or any(neginf):
            for index, counts in enumerate(zip(nan, posinf, neginf)):
                if any(counts):
                    bad[index] = Counts(*counts)
        peaks = self._mirror_floats[_PEAK_WORD:end:_RESULT_WORDS].tolist()
        scalars = self._mirror_floats[_SCALAR_WORD:end:_RESULT_WORDS].tolist()
        return peaks, scalars, bad

    def _launch(self, name: str, blocks: int) -> None:
        """Launch a kernel with the parameters that have just been packed."""
        counters["launches"] += 1
        kernel = self._kernels[name]
        stream = self._stream()
        status = self._launch_kernel(kernel, blocks, 1, 1, _THREADS, 1, 1, 0, stream, self._parameter_pointers, None)
        if status:
            self.launch_in_context(_number_in(kernel), blocks, ctypes.addressof(self._parameter_pointers))

    def launch_in_context(self, kernel: int, blocks: int, parameters: int) -> None:
        """Repeat a launch that has failed, most likely because this thread had not entered the device's context."""
        sizes = (blocks, 1, 1, _THREADS, 1, 1, 0)  # of the grid, of a block, and of the shared memory
        with driver.context(self._device):
            driver.call("cuLaunchKernel", c_void_p(kernel), *sizes, self._stream(), c_void_p(parameters), None)

    def _call(self, name: str, *args: Any) -> None:
        """Call the driver, and if that fails, call it again in the device's context.

        That context is nearly always the current one already, and entering it would cost two more calls.
        """
        status = getattr(driver.library(), name)(*args)
        if status:
            with driver.context(self._device):
                driver.call(name, *args)

    def _grow(self, capacity: int) -> None:
        """Allocate room for `capacity` results, on the device and on the host."""
        size = c_size_t(capacity * _RESULT_BYTES)
        with driver.context(self._device):
            results = driver.fetch(c_uint64, "cuMemAlloc_v2", size)
            mirror = driver.fetch(c_void_p, "cuMemAllocHost_v2", size)
            stream = c_void_p(self._current_stream())
            driver.call("cuMemsetD8Async", results, 0, size, stream)
            driver.call("cuEventRecord", self._finished, stream)
            self._last_stream = _number_in(stream)
            self.target = None
            if self._results:
                self._move_results(results, stream)
        self._results = results.value
        self._mirror = mirror.value
        self._capacity = capacity

        mirror_array = (ctypes.c_char * size.value).from_address(self._mirror)
        mirror_bytes = memoryview(mirror_array).cast("B")
        self._mirror_integers = mirror_bytes.cast("Q")
        self._mirror_floats: Any = mirror_bytes.cast("d")

    def _move_results(self, destination: c_uint64, stream: c_void_p) -> None:
        """Wait for the scans so far, copy their results to new memory, and free the old memory."""
        driver.call("cuCtxSynchronize")
        size = c_size_t(self._capacity * _RESULT_BYTES)
        driver.call("cuMemcpyDtoDAsync_v2", destination, c_uint64(self._results), size, stream)
        driver.call("cuStreamSynchronize", stream)
        driver.call("cuMemFree_v2", c_uint64(self._results))
        driver.call("cuMemFreeHost", c_void_p(self._mirror))
