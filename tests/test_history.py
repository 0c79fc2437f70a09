import dataclasses

import numpy as np
import pytest

from layerscope.data.sites import Site, execution_order


def test_sites_are_in_execution_order(history):
    assert list(history) == [(n, "activation") for n in "012"] + [(n, "gradient") for n in "210"]


def test_orders_of_pipeline_stages_and_branches_join():
    def order(text):
        return [
            Site(word[1:], {"+": "activation", "-": "gradient"}[word[0]]) for word in text.split()
        ]

    assert execution_order([order("+a -a"), order("+b -b")]) == order("+a +b -b -a")
    assert execution_order([order("+a +c -c -a"), order("+a +b +c -c -b -a")]) == order(
        "+a +b +c -c -b -a"
    )


def test_windows_keep_totals_and_extremes(history):
    coarse = history.coarsen(4)
    assert (coarse.steps.tolist(), coarse.last_steps.tolist()) == ([0, 4], [3, 5])
    for site, summary in history.items():
        np.testing.assert_array_equal(coarse[site].hist[0], summary.hist[:4].sum(axis=0))
        assert coarse[site].max[1] == summary.max[4:].max()
        assert coarse[site].std[0] == pytest.approx(
            (summary[0] + summary[1] + summary[2] + summary[3]).std
        )


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("0", "pair"),
        (("0", "input"), "only activation, gradient"),
        (("7", "activation"), "no site is named '7'"),
    ],
)
def test_a_missing_site_is_explained(history, key, message):
    assert key not in history
    with pytest.raises(KeyError, match=message):
        history[key]


def test_histories_with_other_steps_or_modes_are_unequal(history):
    assert history == history.select()
    later = history.steps + 1
    assert history != dataclasses.replace(history, steps=later, last_steps=later)
    assert history != dataclasses.replace(history, mode="eval")
