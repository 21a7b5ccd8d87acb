"""Compares the scan of the current device, and the portable scan, with NumPy."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanwatch.core.arrays import F32, Array, count_bad
from nanwatch.framework.tensors import from_host, place_key
from nanwatch.scan import build_ptx
from nanwatch.scan.backup import Cuts
from nanwatch.scan.choose import scan_now, scanner_for
from nanwatch.scan.portable import PortableScanner
from nanwatch.scan.readings import NOT_MEASURED
from tests.support import Net, assert_blames, batch, fault_of, python, tensor

DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def draw(seed, dtype, size):
    """Return a random array with up to three non-finite values."""
    random = np.random.RandomState(seed)
    is_complex = "complex" in dtype
    if is_complex:
        size *= 2
    values = random.randn(size) * 100
    if size:
        for place in random.randint(0, size, random.randint(0, 4)):
            values[place] = random.choice([np.nan, np.inf, -np.inf])
    if is_complex:
        values = values.view("complex128")
    return Array(values, "float64").astype(dtype)


def assert_matches(readings, index, values):
    reals = np.concatenate([values.real.ravel(), values.imag.ravel()])
    assert readings.bad.get(index, (0, 0, 0)) == count_bad(reals)
    assert readings.peaks[index] == np.abs(reals[np.isfinite(reals)]).max(initial=0)


@pytest.mark.parametrize("portable", [False, True])
@given(
    st.lists(
        st.tuples(st.integers(0, 999), st.sampled_from(DTYPES), st.sampled_from([0, 1, 5, 2048, 2049, 140_000])),
        max_size=6,
    )
)
def test_agrees_with_numpy(portable, specs):
    arrays = [draw(*spec) for spec in specs]
    tensors = [from_host(array, paddle.get_device()) for array in arrays]
    if portable:
        scanner = PortableScanner(place_key(batch()), scanner_for)
    else:
        scanner = scanner_for(batch())
    for each in tensors:
        scanner.add(each)
    readings = scanner.read()
    scanner.close()
    for index, array in enumerate(arrays):
        assert_matches(readings, index, array.data)


@pytest.mark.parametrize("extreme", [7.5, -7.5, np.inf, -np.inf, np.nan, -np.nan])
@pytest.mark.parametrize("rest", [[0.0], [-0.0], [1.0], [-1.0], [2.0, -3.0]])
def test_a_long_tensor_of_either_sign(extreme, rest):
    values = np.resize(np.array(rest, "float32"), 1_100_000)
    values[200_001] = extreme
    assert_matches(scan_now([paddle.to_tensor(values)]), 0, values)


def test_large_small_and_deferred_tensors_keep_their_indices():
    random = np.random.RandomState(0)
    scanner = scanner_for(batch())
    large = max(1_100_000, scanner.max_pending_elements + 1)
    arrays = [draw(seed, dtype, size) for seed, dtype in enumerate(DTYPES * 2) for size in (3, large)]
    tensors = [from_host(array, paddle.get_device()) for array in arrays]
    for _ in range(20):
        chosen = random.randint(len(arrays), size=8).tolist()
        deferred = (random.rand(8) < 0.4).tolist()
        covers = (random.rand(8) < 0.7).tolist()
        for choice, is_deferred, is_covering in zip(chosen, deferred, covers):
            if is_covering:
                scanner.cover_deferred()
            if is_deferred:
                scanner.add_deferred(tensors[choice])
            else:
                scanner.add(tensors[choice])
        readings = scanner.read()
        for index, choice in enumerate(chosen):
            if readings.kinds[index] == NOT_MEASURED and index + 1 not in readings.bad:
                assert deferred[index]
                assert covers[index + 1]
            else:
                assert_matches(readings, index, arrays[choice].data)
    scanner.close()


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("view", [np.s_[:, 1], np.s_[1:, ::3], np.s_[::-1], np.s_[3]])
def test_views_are_scanned_in_place(dtype, view):
    for seed in range(8):
        values = draw(seed, dtype, 35).data.reshape(5, 7)
        part = paddle.to_tensor(values)[view]
        contiguous = part.is_contiguous()
        assert_matches(scan_now([part]), 0, values[view])
        assert part.is_contiguous() == contiguous


@pytest.mark.parametrize("dtype", DTYPES[:4])
def test_a_scalar_keeps_its_sign(dtype):
    array = Array(np.array(-2.5), "float64").astype(dtype)
    assert scan_now([from_host(array, paddle.get_device())]).scalars[0] == -2.5


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2 has one enum of types")
@pytest.mark.parametrize("count", [1, 3])
def test_a_type_is_not_taken_for_another_of_the_same_number(count):
    integers = [tensor([-1, -1], "int16")] * count
    floats = [tensor([1, np.nan], "float32")] * count
    for _ in range(2):
        assert scan_now(integers).bad == {}
        with paddle.pir_utils.OldIrGuard():
            assert scan_now(floats).bad == dict.fromkeys(range(count), (1, 0, 0))


def test_what_cannot_be_non_finite_reads_as_zero():
    readings = scan_now([batch(), tensor([-1], "int32"), tensor([True], "bool"), paddle.Tensor()])
    assert readings.bad == {}
    assert readings.peaks[1:] == [0, 0, 0]


@pytest.mark.parametrize("way", ["hook", "forward"])
def test_integers_from_a_layer_that_usually_gives_floats_are_not_read_as_nan(way):
    def take_log(hidden):
        return paddle.log(hidden * model.quantizer(hidden).astype("float32") - 100)  # culprit

    def minus_one(*_):
        return paddle.full([6, 4], -1, "int32")  # the bits of a NaN

    def run():
        if way == "hook":
            model.quantizer.register_forward_post_hook(minus_one)
        else:
            model.quantizer.forward = minus_one
        model(batch()).sum().backward()

    model = Net(take_log)
    model.quantizer = paddle.nn.Linear(4, 4)
    assert_blames(fault_of(model, run), "log")


def test_a_tensor_on_another_device_keeps_its_index():
    assert scan_now([batch(), batch(poison=np.nan).cpu(), batch(poison=-np.inf)]).bad == {1: (1, 0, 0), 2: (0, 0, 1)}


def test_a_closed_scanner_serves_one_user_and_has_forgotten_the_last():
    scanner = scanner_for(batch())
    scanner.add_all([batch(poison=np.nan)] * 3)
    scanner.add(batch(poison=np.inf))
    scanner.close()
    scanner.close()
    first = scanner_for(batch())
    second = scanner_for(batch())
    assert first is scanner
    assert second is not scanner
    first.add(tensor([-2.0]))
    assert first.read() == ([2.0], [-2.0], [F32], {})


@pytest.mark.parametrize(
    ("values", "number"),
    [
        ([-2], -2),
        ([0], 0),
        ([3], 3),
        ([1, -5], 5),
        ([1, np.inf, -np.inf], np.inf),
        ([-np.inf], -np.inf),
        ([1, np.nan], np.nan),
    ],
)
def test_a_loss_of_several_elements_is_one_number_in_the_journal(values, number):
    np.testing.assert_equal(scan_now([tensor(values)]).as_number(0), number)


def test_saved_values_come_back():
    first = batch()
    second = tensor([1, 2, 3], "int64")
    restore = scanner_for(first).save([first, second])
    first.set_value(np.zeros((6, 4), "float32"))
    second.set_value(np.zeros(3, "int64"))
    restore()
    assert (first.numpy() == batch().numpy()).all()
    assert second.numpy().tolist() == [1, 2, 3]


def test_the_shipped_ptx_is_what_the_source_compiles_to():
    """It compiles in a process of its own, since NVRTC leaves the locale set to ASCII."""
    pytest.importorskip("nvidia.cuda_nvrtc")
    run = python("-c", "from nanwatch.scan import build_ptx; print(build_ptx.compile_ptx(), end='')")
    shipped = Path(build_ptx.__file__).with_name("kernel.ptx").read_text()
    assert run.stdout == shipped, run.stderr
    assert ".target sm_60" in shipped


def test_a_kept_layout_follows_the_tensors():
    scanner = scanner_for(batch())
    for dtype in DTYPES * 2:
        for size in (3, 9000, 4):
            arrays = [draw(seed, dtype, size) for seed in range(30)]
            scanner.add(batch())
            tensors = [from_host(array, paddle.get_device()) for array in arrays]
            scanner.add_all(tensors)
            readings = scanner.read()
            for index, array in enumerate(arrays, 1):
                assert_matches(readings, index, array.data)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=20), st.sampled_from([256, 1024, 1 << 20]))
def test_a_backup_in_pieces_holds_every_byte_once(sizes, piece_bytes):
    cuts = Cuts(sizes, piece_bytes)
    tensors = [index << 24 for index in range(len(sizes))]
    pieces = np.arange(len(cuts.piece_sizes)) << 24
    copies = cuts.copies(tensors, pieces).tolist()
    read = [byte for source, _, size in copies for byte in range(source, source + size)]
    written = {byte for _, target, size in copies for byte in range(target, target + size)}
    assert read == [start + offset for start, size in zip(tensors, sizes) for offset in range(size)]
    assert len(written) == len(read)
    assert all(byte % (1 << 24) < cuts.piece_sizes[byte >> 24] for byte in written)
