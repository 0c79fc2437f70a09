import json
import logging
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerscope
from benchmarks.bugs import cases, healthy, recipes
from layerscope.analysis.diagnosis.live import LiveDiagnosis
from layerscope.recording.alerts import Alerts
from layerscope.recording.background import Buffered


def spoil(run):
    run.model[3].bias.data[0] = torch.nan


def test_a_lasting_nan_is_logged_once(caplog):
    recipes.MLP.but(each_step=recipes.at(30, spoil), steps=400).train(alerts=True)
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert 'NaN in the output of layer "3" (Linear) at step 30' in record.getMessage()


def test_it_is_told_even_if_no_other_step_follows():
    told = []
    with layerscope.watch(model := nn.Identity(), alerts=told.append) as monitor:
        for step in range(12):
            model(torch.ones(9) * (100 if step == 11 else 1))
            monitor.step()
        deadline = time.monotonic() + 20
        while not told and time.monotonic() < deadline:
            time.sleep(0.01)
        assert [(finding.code, finding.step) for finding in told] == [("spike", 11)]


def test_raise_stops_a_dead_job_with_its_run_on_the_disk(tmp_path):
    model = recipes.mlp()
    monitor = layerscope.watch(model, alerts="raise", path=tmp_path)
    with pytest.raises(layerscope.TrainingFault, match="is dead") as caught:
        for step in range(1000):
            model[1].bias.data -= 100 * (step == 300)
            model(recipes.digits()[0]).sum().backward()
            monitor.step()
    assert (caught.value.finding.name, caught.value.finding.step) == ("2", 300)
    assert step <= 302 + 50
    assert layerscope.load(tmp_path).steps[-1] == step
    monitor.close()


@pytest.mark.parametrize(
    "name", ["LoRA", "zero-initialized layers", "CNN with SGD, for long", "GAN", "DQN"]
)
@pytest.mark.parametrize("every", [1, "auto"])
@pytest.mark.slow
def test_a_healthy_run_stays_silent(name, every):
    told = []
    healthy.RECIPES[name].train(alerts=told.append, every=every)
    assert told == []


def test_a_skipped_step_is_no_fault():
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with layerscope.watch(model, scaler=scaler, alerts=(told := []).append) as monitor:
        for step in range(60):
            loss = model(torch.randn(8, 4)).mean()
            scaler.scale(loss * (torch.inf if step % 20 == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.step(loss=loss)
    assert told == []


def test_under_auto_a_finding_sharpens_from_a_block_to_a_layer():
    model, told = recipes.gpt(), []
    with layerscope.watch(model, every="auto", alerts=told.append) as monitor:
        for step in range(31):
            model[1][1].mlp[1].weight.data[0, 0] = torch.nan if step >= 18 else 0
            model(recipes.text()[0]).sum().backward()
            monitor.step()
            monitor.flush()
    assert [(finding.name, finding.step) for finding in told] == [("1.1", 18), ("1.1.mlp.1", 20)]
    assert monitor.history()["0", "activation"].count.nonzero()[0][:4].tolist() == [0, 16, 20, 21]


def test_a_wrong_choice_and_a_listener_that_raises():
    with pytest.raises(ValueError, match="alerts must be"):
        layerscope.watch(nn.ReLU(), alerts="loud")
    monitor = layerscope.watch(model := nn.ReLU(), alerts=lambda finding: 1 / 0)
    model(torch.tensor([torch.nan]))
    with pytest.warns(RuntimeWarning, match="function for alerts raised"):
        monitor.close()


class Risky(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(0.5)

    def forward(self, x, *, shift):
        y = self.dropout(self.linear(x).abs() + 1) + 1e-3
        return torch.log(y + shift)


@pytest.mark.parametrize("way", ["eager", "compiled before", "compiled after"])
def test_an_incident_keeps_each_micro_batch_and_finds_the_line(tmp_path, way):
    model, x, shift, wanted = Risky(), torch.zeros(1, 4), torch.zeros(()), []
    options = {"fullgraph": True, "backend": "aot_eager"}
    call = torch.compile(model, **options) if way == "compiled before" else model
    with layerscope.watch(call, "", incidents=tmp_path, alerts=lambda finding: None) as monitor:
        if way == "compiled after":
            call = torch.compile(lambda x, shift: model(x, shift=shift), **options)
        for step in range(20):
            for part in range(2):
                x.normal_()  # the loader reuses its buffers
                shift.fill_(-50 if (step, part) == (7, 1) else 0)
                wanted += [x.clone()] * (step == 7)
                call(x, shift=shift).sum().backward()
            monitor.step()
    incident, state = layerscope.load_incident(tmp_path), torch.get_rng_state()
    assert (incident.finding.step, incident.has_all_calls) == (7, True)
    assert incident.history["", "activation"].nans[7] == 4
    torch.testing.assert_close([one.args[0] for one in incident.calls], wanted)
    replay = incident.replay(model)
    assert (replay.call, replay.operation, replay.file) == (1, "aten.log.default", __file__)
    assert replay.source == "return torch.log(y + shift)"
    assert torch.equal(state, torch.get_rng_state())
    model.linear.weight.data[0] = torch.nan
    assert "weights have changed" in str(incident.replay(model))


def test_replay_draws_the_same_dropout_and_looks_into_the_backward_pass(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.02), cases.Apply(lambda x: x.abs().sqrt()))
    with layerscope.watch(model, incidents=tmp_path, alerts=lambda finding: None) as monitor:
        for _ in range(300):
            model(torch.ones(1, 1)).sum().backward()
            monitor.step()
    replay = layerscope.load_incident(tmp_path).replay(model)
    assert "backward pass" in str(replay) and "x.abs().sqrt()" in replay.source


def test_incidents_are_bounded_in_memory_and_on_the_disk(tmp_path):
    model, options = nn.Identity(), {"alerts": lambda finding: None, "incident_bytes": 100_000}
    with layerscope.watch(model, incidents=tmp_path, **options) as monitor:
        for step in range(20 * 60):
            model(torch.tensor([torch.nan if step % 60 == 10 else 1.0]))
            monitor.step()
            if step % 60 == 20:
                monitor.flush()
    paths = sorted(tmp_path.iterdir())
    assert len(paths) == 16
    first = layerscope.load_incident(paths[0])
    assert (first.finding.step, first.calls) == (10, [])
    (paths[0] / "incident.json").write_text(json.dumps({"version": 4}))
    with pytest.raises(ValueError, match="upgrade"):
        layerscope.load_incident(paths[0])


@pytest.mark.parametrize("way", ["listener", "subscriber", "logging handler"])
@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt()], ids=repr)
def test_no_callback_ends_a_thread_or_loses_steps(tmp_path, way, error):
    calls, earlier = [], set(threading.enumerate())

    def leave(*arguments):
        calls.append(arguments)
        raise error

    model, logger, handler = nn.Linear(4, 4), logging.getLogger("layerscope"), logging.Handler()
    handler.emit = leave
    if way == "logging handler":
        logger.addHandler(handler)
    with pytest.warns(RuntimeWarning, match="cannot end the job"):
        monitor = layerscope.watch(
            model, path=tmp_path, alerts=leave if way == "listener" else True
        )
        if way == "subscriber":
            monitor.subscribe(leave)
        threads = set(threading.enumerate()) - earlier
        try:
            for step in range(256):
                model(torch.full((4,), torch.nan if step % 60 == 9 else 1.0))
                monitor.step()
                if step % 20 == 0:
                    monitor.flush()
            assert len(threads) >= 2 and all(thread.is_alive() for thread in threads)
            monitor.close()
        finally:
            logger.removeHandler(handler)
    assert len(calls) >= 4
    assert layerscope.load(tmp_path).steps.tolist() == list(range(256))


@pytest.mark.parametrize("alerts", [True, "raise"])
def test_a_step_waits_for_slow_rules_only_if_they_may_raise(monkeypatch, alerts):
    released, waits = threading.Event(), []
    monkeypatch.setattr(LiveDiagnosis, "news", lambda *given: released.wait() and ([], []))
    monkeypatch.setattr(Buffered, "wait", lambda sink, timeout: waits.append(timeout))
    with layerscope.watch(model := nn.Linear(4, 4), alerts=alerts) as monitor:
        for _ in range(200):
            model(torch.ones(4))
            monitor.step()
        released.set()
    assert bool(waits) == (alerts == "raise")


def test_an_incident_keeps_its_batch_while_the_alerts_lag(monkeypatch, tmp_path):
    released, write = threading.Event(), Alerts.write
    monkeypatch.setattr(Alerts, "write", lambda *given: released.wait() and write(*given))
    with layerscope.watch(model := nn.Linear(4, 4), incidents=tmp_path) as monitor:
        for step in range(300):
            model(torch.full((4,), torch.nan if step == 9 else 1.0))
            monitor.step()
        released.set()
    (saved,) = tmp_path.iterdir()
    assert layerscope.load_incident(saved).calls[0].args[0].isnan().all()


def test_a_replay_says_if_it_could_not_repeat_the_backward_pass(tmp_path):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(lambda y: (self[1](y) * 0).sqrt(), self[0](x), use_reentrant=True)

    model = Checkpointed(nn.Linear(2, 2), nn.Linear(2, 2))
    with layerscope.watch(model, incidents=tmp_path, alerts=lambda finding: None):
        model(torch.ones(1, 2)).sum().backward()
    assert "backward pass could not be" in str(layerscope.load_incident(tmp_path).replay(model))
