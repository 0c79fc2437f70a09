"""A replay repeats the call as it was, or says truly why it cannot."""

import enum

import pytest
import torch
from torch import nn

import layerscope


class Logarithm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(4).eval(), nn.Linear(4, 4)

    def forward(self, x, factor=1.0):
        return self.head((self.norm(x) * factor).log())


def test_an_open_monitor_does_not_record_it_and_each_module_has_its_old_mode(tmp_path):
    model = Logarithm()
    with layerscope.watch(model, incidents=tmp_path) as monitor:
        model(-torch.ones(2, 4)), monitor.step(), monitor.flush()
        for is_training in (True, False):  # in train mode, the norm would give zeros and -Inf
            replay = layerscope.load_incident(tmp_path).replay(model.train(is_training))
            assert "aten.log.default makes the first NaN" in replay.message
            assert model.norm.training == is_training
        model.train().norm.eval()
        model(torch.ones(2, 4)), monitor.step()
    assert monitor.history()["head", "activation"].nans.tolist() == [8, 0]


@pytest.mark.parametrize(("value", "is_named"), [(torch.inf, True), (0.0, False)])
def test_an_inf_in_the_batch_is_named_unless_it_is_a_mask(tmp_path, value, is_named):
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    with layerscope.watch(model, incidents=tmp_path) as monitor:
        model(torch.tensor([[value, -torch.inf]])), monitor.step()
    message = layerscope.load_incident(tmp_path).replay(model).message
    assert "makes the first NaN" in message
    assert message.endswith("The batch already holds Inf: args[0] of call 0 has 2.") == is_named


class IgnoresItsSecondArgument(nn.Module):
    def forward(self, x, other):
        return x.log()


@pytest.mark.parametrize(
    ("other", "is_named"),
    [
        (torch.ones(2).to(torch.float8_e4m3fn), False),
        (torch.tensor([0, torch.inf]).to(torch.float8_e5m2), True),
        (torch.tensor([0, torch.inf]).to(torch.complex64), True),
        (torch.tensor([0, torch.inf]).to_sparse(), True),
        (torch.tensor([0, -torch.inf]).to_sparse(), False),
    ],
    ids=["e4m3", "e5m2", "complex", "sparse", "sparse mask"],
)
def test_the_search_for_inf_takes_any_dtype_and_layout(tmp_path, other, is_named):
    with layerscope.watch(model := IgnoresItsSecondArgument(), incidents=tmp_path) as monitor:
        model(-torch.ones(2), other), monitor.step()
    replay = layerscope.load_incident(tmp_path).replay(model)
    assert replay.operation == "aten.log.default"
    assert replay.message.endswith("holds Inf: args[1] of call 0 has 1.") == is_named


def test_a_call_that_was_too_large_is_missed_openly(tmp_path):
    model = Logarithm()
    with layerscope.watch(model, incidents=tmp_path, incident_bytes=100_000) as monitor:
        for _ in range(4):
            model(torch.ones(2, 4)), monitor.step()
        with pytest.warns(RuntimeWarning, match="larger than incident_bytes"):
            model(-torch.ones(20_000, 4))
        model(torch.ones(2, 4)), monitor.step()
    incident = layerscope.load_incident(tmp_path)
    assert not incident.has_all_calls and "were not kept" in incident.replay(model).message


@pytest.mark.parametrize("factor", [2.0, {enum.Enum("Key", "A").A: 2.0}])
def test_what_compiled_code_does_not_keep(tmp_path, factor):
    class Indexing(Logarithm):
        def forward(self, x, factor):
            return super().forward(x, sum(factor.values()) if isinstance(factor, dict) else factor)

    model = Indexing()
    with layerscope.watch(model, incidents=tmp_path) as monitor:
        torch.compile(lambda x: model(x, factor), backend="eager")(-torch.ones(2, 4))
        monitor.step()
    incident = layerscope.load_incident(tmp_path)
    assert isinstance(incident.calls[0].args[1], layerscope.Placeholder)
    assert "cannot be repeated" in incident.replay(model).message
