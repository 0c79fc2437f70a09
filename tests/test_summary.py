import pickle

import numpy as np
import pytest
import torch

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
