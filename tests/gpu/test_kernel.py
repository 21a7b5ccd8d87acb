"""Compares the CUDA kernel with NumPy.

Each buffer is an allocation of its own, so that compute-sanitizer sees any stray read.
"""

import contextlib
from ctypes import c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

from nanwatch.core.arrays import BF16, F16, F32, F64, count_bad, from_bfloat16, to_bfloat16
from nanwatch.scan import driver, launcher
from nanwatch.scan.readings import WIDTHS

SIZES = [1, 2, 7, 8, 9, 255, 256, 4097, 8191, 8192, 16385, 100_003, 1_000_001]


@pytest.fixture
def device():
    try:
        driver.card(0)
    except driver.CudaError:
        pytest.skip("no GPU")
    with driver.context(0), contextlib.ExitStack() as stack:

        def allocate(size):
            address = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(size))
            stack.callback(driver.call, "cuMemFree_v2", address)
            return address.value

        yield allocate


def upload(address, data):
    driver.call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(data.ctypes.data), c_size_t(data.nbytes))


def download(address, size):
    data = np.empty(size, np.uint8)
    driver.call("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), c_uint64(address), c_size_t(size))
    return data.tobytes()


def draw(random, kind, size):
    """Return raw storage and its values. They have any magnitude, and may be non-finite anywhere, at the ends too."""
    exponent_limit = 4 if kind == F16 else 30
    values = random.randn(size) * 10.0 ** random.randint(-7, exponent_limit)
    for place in random.choice([0, size - 1, *random.randint(0, size, 6)], random.randint(0, 5)):
        values[place] = random.choice([np.nan, -np.nan, np.inf, -np.inf])
    if kind == BF16:
        return to_bfloat16(values), from_bfloat16(to_bfloat16(values))
    values = values.astype({F16: "f2", F32: "f4", F64: "f8"}[kind])
    return values, values


def expect(scanner, arrays):
    """Collect the results, and check that they are those of the arrays."""
    scanner.request(len(arrays))
    peaks, scalars, bad = scanner.collect()
    for index, values in enumerate(arrays):
        assert bad.get(index, (0, 0, 0)) == count_bad(values)
        assert peaks[index] == np.abs(values[np.isfinite(values)]).max(initial=0)
        np.testing.assert_equal(scalars[index], float(values.flat[0]))


@pytest.mark.parametrize("kind", [F16, BF16, F32, F64])
def test_every_size_and_offset(device, kind):
    random = np.random.RandomState(kind)
    scanner = launcher.Launcher(0, int)
    arrays = []
    stored = []
    for size in SIZES:
        for offset in [*range(0, 16, WIDTHS[kind])] * 2:
            raw, values = draw(random, kind, size)
            address = device(offset + raw.nbytes) + offset
            upload(address, raw)
            scanner.add(len(arrays), address, size, kind)
            arrays.append(values)
            stored.append((address, raw.tobytes()))
    expect(scanner, arrays)
    assert all(download(address, len(content)) == content for address, content in stored)


@pytest.mark.parametrize("kind", [F16, BF16, F32, F64])
def test_strided_views(device, kind):
    random = np.random.RandomState(kind)
    scanner = launcher.Launcher(0, int)
    arrays = []
    for view in (np.s_[:, ::2], np.s_[::-1, 3:9, 1], np.s_[5:6, :, ::3], np.s_[..., 0]):
        raw, values = (array.reshape(20, 30, 7) for array in draw(random, kind, 4200))
        address = device(raw.nbytes)
        upload(address, raw)
        part = raw[view].T
        strides = [stride // raw.itemsize for stride in part.strides]
        scanner.scan_strided(len(arrays), address + part.ctypes.data - raw.ctypes.data, part.shape, strides, kind)
        arrays.append(values[view].T)
    expect(scanner, arrays)


def test_more_than_two_to_the_31_elements(device):
    size = 2**32 + 5
    scanner = launcher.Launcher(0, int)
    address = device(2 * size)
    driver.call("cuMemsetD16_v2", c_uint64(address), 0x3C00, c_size_t(size))
    for place, value in ((2**31 + 3, np.nan), (2**32 - 9, 7), (size - 1, -np.inf)):
        upload(address + 2 * place, np.array([value], "f2"))
    scanner.add(0, address, size, F16)
    expect(scanner, [np.array([1, np.nan, 7, -np.inf])])


def test_results_grow_and_start_afresh(device):
    scanner = launcher.Launcher(0, int)
    values = np.array([2, np.inf], "f4")
    address = device(8)
    upload(address, values)
    for index in range(9000):
        scanner.add(index, address, 2, F32)
    expect(scanner, [values] * 9000)
    scanner.add(0, address, 1, F32)
    expect(scanner, [values[:1]])


@pytest.mark.parametrize("next_is_bad", [False, True])
def test_a_covered_entry_is_read_only_behind_a_bad_result(device, next_is_bad):
    scanner = launcher.Launcher(0, int)
    values = np.ones(3_000_000, "f4")
    values[[5, -2]] = np.nan
    address = device(values.nbytes)
    upload(address, values)
    next_size = 8 if next_is_bad else 4  # the first NaN is element 5
    scanner.add(1, address, next_size, F32)
    scanner.flush()
    scanner.add(0, address, values.size, F32, is_covered=True)
    scanner.request(2)
    _, _, bad = scanner.collect()
    if next_is_bad:
        assert bad == {0: (2, 0, 0), 1: (1, 0, 0)}
    else:
        assert bad == {}


def test_gather(device):
    random = np.random.RandomState(0)
    pieces = [random.randint(0, 256, size).astype("u1") for size in random.randint(1, 20_000, 200)]
    addresses = [device(piece.size) for piece in pieces]
    total = sum(piece.size for piece in pieces)
    for address, piece in zip(addresses, pieces):
        upload(address, piece)
    target = device(total)
    launcher.Launcher(0, int).gather(launcher.pack_copies([piece.size for piece in pieces]), addresses, target)
    assert download(target, total) == np.concatenate(pieces).tobytes()


def test_packed_tables_can_be_launched_again(device):
    random = np.random.RandomState(0)
    scanner = launcher.Launcher(0, int)
    kinds = random.randint(0, 4, 400).tolist()
    sizes = random.randint(1, 30_000, 400).tolist()
    lengths = [size * WIDTHS[kind] for size, kind in zip(sizes, kinds)]
    addresses = [device(length) for length in lengths]
    table = launcher.pack_scans(lengths, kinds)
    for _ in range(2):
        drawn = [draw(random, kind, size) for kind, size in zip(kinds, sizes)]
        for address, (raw, _) in zip(addresses, drawn):
            upload(address, raw)
        scanner.scan_table(table, addresses, 3)
        expect(scanner, [np.zeros(1)] * 3 + [values for _, values in drawn])


@pytest.mark.parametrize(("bad_index", "is_copied"), [(None, False), (0, False), (1, True), (700, True)])
def test_a_backup_is_made_only_behind_a_bad_flagged_result(device, bad_index, is_copied):
    random = np.random.RandomState(0)
    scanner = launcher.Launcher(0, int)
    values = np.array([1, np.nan], "f4")
    scanned = device(8)
    upload(scanned, values)
    for index in range(701):
        if index == bad_index:
            scanner.add(index, scanned, 2, F32)
        else:
            scanner.add(index, scanned, 1, F32)
    scanner.request(701, flag_from=1)
    pieces = [random.randint(1, 256, size).astype("u1") for size in [1, 15, 16, 17, *random.randint(1, 90_000, 200)]]
    sources = [device(piece.size + index % 3) + index % 3 for index, piece in enumerate(pieces)]
    targets = [device(piece.size) for piece in pieces]
    for source, target, piece in zip(sources, targets, pieces):
        upload(source, piece)
        upload(target, piece * 0)
    scanner.copy_if_bad(np.column_stack([sources, targets, [piece.size for piece in pieces]]))
    scanner.collect()
    assert all(download(at, piece.size) == (piece * is_copied).tobytes() for at, piece in zip(targets, pieces))
