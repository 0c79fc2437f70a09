import pickle

import numpy as np
import pytest
import torch

import layerscope
from layerscope import Summary, summarize
from tests.cases import cases
from tests.reference import assert_summarizes


def test_merged_equals_whole():
    assert (summarize(torch.zeros(2)) + summarize(torch.full((2,), 2.0))).std == pytest.approx(
        1.1547005
    )
    for name, x, *_ in cases("distributions") + cases("non_finite"):
        parts = x.tensor_split([1, 1, 300, 5000])
        assert_summarizes(sum(summarize(part) for part in parts), x, note=name)


def test_the_empty_summary_is_the_identity():
    summary = summarize(torch.randn(100) + 1e8)
    assert summary + Summary.empty() == summary == Summary.empty() + summary
    assert summarize(torch.empty(0)) == Summary.empty() != summary
    empty = Summary.empty()
    assert np.isnan([empty.mean, empty.std, empty.min, empty.max, empty.rms, empty.absmax]).all()


@pytest.mark.parametrize("other", [{"bins": 41}, {"bins_range": (0, 10)}])
def test_different_edges_do_not_merge(other):
    with pytest.raises(ValueError, match="different edges"):
        summarize(torch.ones(3)) + summarize(torch.ones(3), **other)


def test_derived_fields():
    summary = summarize(torch.tensor([3.0, -4.0, torch.inf, -torch.inf, 0.0]), 4, (-2, 2))
    assert summary.rms == pytest.approx((25 / 3) ** 0.5)
    assert (summary.absmax, summary.infs, summary.count) == (4, 2, 5)
    assert summary.edges.tolist() == [-2, -1, 0, 1, 2]
    assert summary.hist.dtype == summary.count.dtype == np.int64
    assert pickle.loads(pickle.dumps(summary)) == summary


def test_the_step_axis(history):
    summary = history["0", "activation"]
    assert summary.hist.shape == (6, 40)
    assert summary[2:4].steps.tolist() == [2, 3]
    assert summary[-1].std == summary.std[-1]
    assert summary.total().std == pytest.approx(sum(summary[i] for i in range(6)).std)
    assert (summary + summary).count.tolist() == [256] * 6
    with pytest.raises(ValueError, match="different steps"):
        summary[:2] + summary[2:4]
    with pytest.raises(TypeError, match="no step axis"):
        summary[0][0]


SAMPLES = {
    "normal": lambda n: torch.randn(n),
    "relu": lambda n: torch.randn(n).relu(),
    "gradient": lambda n: torch.randn(n) * 1e-8,
    "huge": lambda n: torch.randn(n) * 1e7,
    "heavy": lambda n: -torch.randn(n).mul(6).exp(),
    "on the edges": lambda n: torch.randint(-24, 24, (n,)) / 2 + torch.randint(-2, 3, (n,)) * 4e-7,
    "constant": lambda n: torch.full((n,), 0.3),
    "with NaN": lambda n: torch.cat([torch.randn(n), torch.tensor([torch.nan, -torch.inf])]),
}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("binning", [(40, (-10, 10)), (7, (0.1, 3.3)), (1, (-2, -1))], ids=str)
def test_quantile_bounds_hold(sample, dtype, binning):
    for size in (1, 2, 7, 3000):
        x = SAMPLES[sample](size).to(dtype)
        summary = layerscope.summarize(x, bins=binning[0], bins_range=binning[1])
        for q in (0, 0.001, 0.1, 0.3, 0.5, 0.75, 0.99, 1):
            estimate, low, high = summary.quantile(q)
            assert low <= np.quantile(x[x.isfinite()].double().numpy(), q) <= high
            assert low <= estimate <= high


@pytest.mark.parametrize("scale", [1e-8, 1, 1e4])
def test_quantile_estimates_are_near(scale):
    x = torch.randn(50_000) * scale
    for q in (0.01, 0.2, 0.9):
        want = float(x.quantile(q))
        assert layerscope.summarize(x).quantile(q).estimate == pytest.approx(want, rel=0.33, abs=0)
    _, low, high = layerscope.summarize(x.abs()).quantile(0.5)
    assert high <= 2 * low


def test_quantiles_by_step(history):
    summary = history["1", "activation"]
    by_step = [summary[step].quantile(0.9) for step in range(6)]
    np.testing.assert_array_equal(summary.quantile(0.9), np.transpose(by_step))
    assert np.isnan(layerscope.Summary.empty().quantile(0.5)).all()
    with pytest.raises(ValueError, match="from 0 to 1"):
        summary.quantile(90)
