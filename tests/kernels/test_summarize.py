import functools
import threading
import time

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import layerscope
from layerscope.bench import footprint
from layerscope.kernels import dispatch, fallback, rows
from layerscope.kernels.binning import Binning
from tests.cases import GROUPS, cases, moved
from tests.reference import assert_summarizes


@pytest.mark.parametrize("group", GROUPS)
def test_equals_the_reference(backend, group):
    for name, x, bins, bins_range in cases(group):
        summary = layerscope.summarize(
            x if backend == "cpu" else moved(x, backend), bins, bins_range
        )
        assert_summarizes(summary, x, bins, bins_range, note=name)


def test_bins_are_those_of_torch_histc(backend):
    for name, x, bins, (lo, hi) in cases("edges"):
        if hi - lo > 1e-35:  # below that, histc's own edges round differently
            summary = layerscope.summarize(x.to(backend), bins, (lo, hi))
            inside = summary.hist.copy()
            inside[0] -= summary.below
            inside[-1] -= summary.above
            np.testing.assert_array_equal(inside, torch.histc(x, bins, lo, hi), err_msg=name)


def test_a_row_merges_what_is_added_to_it(backend):
    parts = [
        torch.randn(n) * scale + mean
        for n, scale, mean in [(9000, 1, 1e5), (0, 1, 0), (7, 3, 1e5 + 2), (70_000, 0.5, 1e5)]
    ]
    parts.insert(1, torch.full((5,), torch.nan))
    binning = Binning(40, -10, 10)
    row = rows.new_rows((), binning, torch.ones(0, device=backend).device)
    writer = dispatch.RowWriter(row, binning)
    for part in parts:
        writer.add(part.to(backend))
    assert_summarizes(rows.read_rows(row.cpu().numpy(), binning), parts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_the_kernel_reads_its_loss_scale_and_switch_when_it_runs(backend, dtype):
    binning, x = Binning(40, -10, 10), (torch.randn(20_001) * 1024).to(dtype)
    row = rows.new_rows((), binning, torch.ones(0, device=backend).device)
    scale, enabled = (
        torch.ones((), device=backend),
        torch.zeros((), dtype=torch.int32, device=backend),
    )
    writer = dispatch.RowWriter(row, binning, enabled)
    writer.add(x.to(backend), scale)
    assert not row.any()
    scale.fill_(2**10)
    enabled.fill_(7)  # with channels it holds the step
    writer.add(x.to(backend), scale)
    unscaled = x.to(torch.promote_types(dtype, torch.float32)) / 1024
    assert_summarizes(rows.read_rows(row.cpu().numpy(), binning), unscaled)


def test_more_than_2_to_the_31_elements(device):
    # Overlapping rows make the kernel read that many from little memory.
    length, count = 2**21, 1025
    x = torch.zeros(length + 8 * count, dtype=torch.bfloat16, device=device)
    x[-8 - 1] = 3  # in the last row alone
    summary = layerscope.summarize(x.as_strided((count, length), (8, 1)))
    total = length * count
    assert total > 2**31
    assert (summary.count, summary.zeros, summary.hist[20], summary.max) == (
        total,
        total - 1,
        total - 1,
        3,
    )
    assert summary.std == pytest.approx(3 / total**0.5, rel=1e-6)


def test_more_than_2_to_the_31_contiguous_elements(device):
    x = torch.zeros(2**31 + 77, dtype=torch.bfloat16, device=device)
    x[-1], x[2**31 - 1] = -5, torch.nan
    summary = layerscope.summarize(x)
    assert (summary.count, summary.zeros, summary.nans, summary.min) == (len(x), len(x) - 2, 1, -5)


def test_threads_change_no_bit():
    x, before, results = torch.randn(1_000_003) + 5, torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(layerscope.summarize(x))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


def test_flushing_subnormals_changes_nothing():
    x = torch.randn(100_000) * 1e-41
    try:
        torch.set_flush_denormal(True)
        summary = layerscope.summarize(x)
        assert x[:8].mul(1).eq(0).all(), "the kernel must restore the setting"
    finally:
        torch.set_flush_denormal(False)
    assert_summarizes(summary, x)


def test_other_threads_run_during_a_large_tensor():
    """Holding the GIL, the kernel would see only one value of the element that is changed."""
    length, count = 2**20, 1024
    memory = np.zeros(length + 2 * count, np.float32)
    x = torch.from_numpy(memory).as_strided((count, length), (2, 1))
    done = threading.Event()

    def keep_changing():
        while not done.is_set():
            memory[length - 1] += 1  # in every row
            time.sleep(0.001)

    thread = threading.Thread(target=keep_changing)
    thread.start()
    try:
        summary = layerscope.summarize(x)
    finally:
        done.set()
        thread.join()
    assert np.count_nonzero(summary.magnitudes) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bins": 0}, "from 1 to 4096"),
        ({"bins": 4097}, "from 1 to 4096"),
        ({"bins": 2.5}, "whole number"),
        ({"bins": True}, "whole number"),
        ({"bins_range": (1, -1)}, "reversed"),
        ({"bins_range": (1, 1)}, "empty"),
        ({"bins_range": (0, float("inf"))}, "finite"),
        ({"bins_range": (float("nan"), 1)}, "finite"),
        ({"bins_range": (1, 1 + 1e-12)}, "float32"),
        ({"bins_range": (-3e38, 3e38)}, "float32"),
        ({"bins_range": 5}, "two numbers"),
        ({"bins_range": "05"}, "two numbers"),
        ({"bins_range": (1, 2, 3)}, "two numbers"),
    ],
)
def test_bad_bins_and_ranges(arguments, message):
    with pytest.raises(ValueError, match=message):
        layerscope.summarize(torch.ones(3), **arguments)


def test_float64_may_use_a_range_that_float32_cannot():
    x = torch.randn(100, dtype=torch.float64) * 1e200
    assert_summarizes(layerscope.summarize(x, 8, (-2e200, 2e200)), x, 8, (-2e200, 2e200))


def test_numpy_arrays_in_any_form():
    array = np.random.default_rng(0).normal(size=(30, 40)).astype(np.float32)
    frozen = array.copy()
    frozen.flags.writeable = False
    for form in (array, array.T, array[::-1, ::-2], frozen, array[0, 0, ...]):
        assert_summarizes(layerscope.summarize(form), torch.tensor(form.copy()))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_whose_memory_is_not_their_values():
    x = torch.randn(6, 5).relu()
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_summarizes(layerscope.summarize(negated), -x)
    for layout in (torch.sparse_coo, torch.sparse_csr):
        assert_summarizes(layerscope.summarize(x.to_sparse(layout=layout)), x)
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([x[:2], x[2:]], layout=layout)
        assert_summarizes(layerscope.summarize(nested), x)
    assert_summarizes(layerscope.summarize(torch._efficientzerotensor(6, 5)), x * 0)
    assert_summarizes(layerscope.summarize(torch.nn.Parameter(x)), x)


def test_unreadable_input_names_the_cause():
    freed = torch.ones(8)[2:]
    freed.untyped_storage().resize_(0)
    with FakeTensorMode():
        fake = torch.ones(3)
    for x, cause in [
        (torch.ones(3, device="meta"), "meta"),
        (fake, "fake"),
        (torch.ones(3, dtype=torch.complex64), "complex64"),
        (freed, "freed|no memory"),
        ([1.0, 2.0], "got list"),
    ]:
        with pytest.raises(TypeError, match=cause):
            layerscope.summarize(x)
    with pytest.raises(TypeError, match="vmap"):
        torch.vmap(layerscope.summarize)(torch.ones(2, 3))


def test_the_fallback_never_needs_a_value_on_the_host():
    """On the meta device, any operation whose result or shape depends on a value raises."""
    binning = Binning(40, -10, 10)
    row = rows.new_rows((), binning, torch.device("meta"))
    fallback.accumulate(torch.empty(3000, 1000, device="meta").T, row, binning, None, None)
    assert row._version > 0


def launches_and_peak(x, real):
    """The number of operations that are not views, and the most memory that they hold."""
    binning = Binning(40, -10, 10)
    row = rows.new_rows((), binning, x.device)
    fallback.prepare(x.device, binning)
    with torch.profiler.profile() as profile:
        fallback.accumulate(x, row, binning, None, None)
    assert_summarizes(rows.read_rows(row.numpy(), binning, real), x)
    views = "view reshape select slice unsqueeze unbind expand_as detach alias"
    outermost = [e for e in profile.events() if e.cpu_parent is None]
    launches = [e for e in outermost if e.name.removeprefix("aten::") not in views.split()]
    job = functools.partial(fallback.accumulate, x, row, binning, None, None)
    return len(launches), footprint.peak_bytes(job, x.device)


@pytest.mark.parametrize("real", [torch.float64, torch.float32], ids=["float64", "as on MPS"])
@pytest.mark.slow
def test_the_fallback_costs_what_its_warning_says(monkeypatch, real):
    monkeypatch.setattr(fallback, "_CPU_CHUNK_SIZE", fallback.DEVICE_CHUNK_SIZE)
    monkeypatch.setattr(rows, "moment_dtype", lambda device: real)
    x = torch.randn(2 * fallback.DEVICE_CHUNK_SIZE, dtype=torch.bfloat16)
    launches, _ = launches_and_peak(x[: fallback.DEVICE_CHUNK_SIZE], real)
    assert launches == pytest.approx(fallback.OPERATIONS, abs=5)
    assert launches_and_peak(x, real)[1] < 250 << 20


def test_a_device_without_a_kernel_warns_once_of_the_cost_and_the_remedy(monkeypatch):
    monkeypatch.setattr(dispatch, "DEVICE_KERNELS", {})
    with pytest.warns(
        RuntimeWarning, match="meta uses the fallback.*operations.*`every`"
    ) as caught:
        for _ in range(2):
            assert dispatch.kernels_of(torch.device("meta")) is None
    assert len(caught) == 1
    assert "NVIDIA" in layerscope.info()["fallbacks"]["meta"]


def test_the_fallback_without_float64(monkeypatch):
    monkeypatch.setattr(rows, "moment_dtype", lambda device: torch.float32)
    binning, parts = Binning(40, -10, 10), [torch.randn(5000) * 1e-25, torch.randn(300) * 3e-25]
    row = rows.new_rows((), binning, torch.device("cpu"))
    for part in parts:
        fallback.accumulate(part, row, binning, None, None)
    assert_summarizes(rows.read_rows(row.numpy(), binning, torch.float32), parts)


@pytest.mark.parametrize("kernel", [dispatch.cpu_kernels()[0], "torch"])
def test_no_temporary_of_the_tensors_size(kernel):
    x = torch.ones(4096, 4100, dtype=torch.bfloat16)[:, 1:]
    before = dispatch.cpu_kernel()
    dispatch.use_cpu_kernel(kernel)
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            assert layerscope.summarize(x).count == x.numel()
    finally:
        dispatch.use_cpu_kernel(before)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= (8 << 20 if kernel == "torch" else 4096)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blocks_that_span_any_number_of_bins(backend, dtype):
    for span in (1, 2, 62, 63, 64, 65, 125, 126, 127, 159, 160, 161, 255, 256, 257):
        x = (torch.rand(5000, dtype=dtype) * span + 3).to(backend)
        assert_summarizes(
            layerscope.summarize(x, 300, (0, 300)), [x], 300, (0, 300), note=str(span)
        )


def test_float64_blocks_of_very_different_sizes(backend):
    normal = torch.randn(4096, dtype=torch.float64)
    for scales in ([0, 1e-300], [1e-300, 0], [1, 1e200], [1e-25, 1e-35, 1e-40], [torch.nan, 1]):
        x = torch.cat([normal * scale for scale in scales]).to(backend)
        assert_summarizes(layerscope.summarize(x), [x], note=str(scales))
