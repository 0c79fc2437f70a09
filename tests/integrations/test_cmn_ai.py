"""The drop-in beside the original, in the real Learner."""

import inspect

import pytest
import torch
from cmn_ai.callbacks import hook as original
from cmn_ai.learner import Learner
from cmn_ai.utils.data import DataLoaders

import layerscope
from tests.integrations import digits

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
NAMES = [
    "Hook",
    "Hooks",
    "HooksCallback",
    "ActivationStats",
    "compute_stats",
    "get_hist",
    "get_min",
]


def learner(*callbacks, model=None):
    model = digits.cnn() if model is None else model
    return Learner(
        model,
        DataLoaders(*digits.loaders()),
        loss_func=torch.nn.functional.cross_entropy,
        lr=0.1,
        callbacks=list(callbacks),
    )


@pytest.mark.parametrize("name", NAMES)
def test_signatures_and_attributes(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    ours, theirs = getattr(layerscope, name), getattr(original, name)
    assert parameters(ours)[: len(parameters(theirs))] == parameters(theirs)
    for attribute in (a for a in dir(theirs) if not a.startswith("_")):
        assert hasattr(ours, attribute)
        if inspect.isfunction(getattr(theirs, attribute)):
            assert parameters(getattr(ours, attribute)) == parameters(getattr(theirs, attribute))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bins": 17, "bins_range": [-3, 3]},
        {"bins_range": (0, 0)},
        {"is_forward": False, "bins_range": (-1e-3, 1e-3)},
    ],
    ids=str,
)
def test_same_numbers_as_the_original(options):
    learners = [learner(source.ActivationStats(**options)) for source in (original, layerscope)]
    for learn in learners:
        learn.fit(2)
    theirs, ours = (learn.activation_stats for learn in learners)
    assert set(vars(theirs)) <= set(vars(ours))
    assert len(ours) == len(theirs) == 4
    torch.testing.assert_close(*(learn.model.state_dict() for learn in learners), rtol=0, atol=0)
    for mine, other in zip(ours, theirs, strict=True):
        assert type(mine.stats) is tuple
        assert len(mine.stats[0]) == 8
        torch.testing.assert_close(mine.stats[2], other.stats[2], rtol=0, atol=0)
        torch.testing.assert_close(
            mine.stats[:2], other.stats[:2], rtol=0, atol=1e-5 * float(min(other.stats[1]))
        )
        assert torch.equal(layerscope.get_hist(other), original.get_hist(mine))
        assert torch.equal(layerscope.get_min(other, (0, 3)), original.get_min(mine, (0, 3)))


@pytest.mark.parametrize("is_forward", [True, False])
def test_a_users_subclass(is_forward):
    def seen_by(source):
        class MyLSUVCallback(source.HooksCallback):
            def __init__(self):
                super().__init__(self.note, on_valid=True, is_forward=is_forward)
                self.seen = []

            def note(self, hook, module, inp, outp):
                self.seen.append((self.epoch, self.training, inp, outp))

        learn = learner(callback := MyLSUVCallback())
        learn.fit(1)
        assert learn.my_lsuv is callback
        return callback.seen

    torch.testing.assert_close(seen_by(layerscope), seen_by(original), rtol=0, atol=0)


def test_a_second_fit_records():
    learn = learner(stats := layerscope.ActivationStats())
    learn.fit(1)
    learn.fit(2)
    assert [len(hook.stats[0]) for hook in stats] == [8] * 4
    assert [site.name for site in stats.history()] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("through_fit", [True, False])
def test_forward_and_backward_in_one_learner(first, through_fit):
    both = [layerscope.ActivationStats(is_forward=flag) for flag in (first, not first)]
    learn = learner(*both[: 2 - through_fit], model=digits.cnn(inplace=True))
    learn.fit(1, callbacks=both[2 - through_fit :])
    assert learn.activation_stats is both[0]
    assert [len(hook.stats[0]) for stats in both for hook in stats] == [4] * 8


def test_hooks_come_off_after_an_exception():
    learn = learner(layerscope.ActivationStats())
    learn.loss_func = lambda *args: 1 / 0
    with pytest.raises(ZeroDivisionError):
        learn.fit(1)
    assert not any(module._forward_hooks for module in learn.model)


def test_passing_it_bare_is_explained():
    with pytest.raises(AttributeError, match="inside a list"):
        learner().fit(1, callbacks=layerscope.ActivationStats())
