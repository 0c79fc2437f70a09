"""What the real TensorBoard and W&B store. W&B runs offline, with its error reporting off."""

import time

import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import layerscope
from layerscope.cli import main
from layerscope.integrations import tensorboard as for_tensorboard
from layerscope.integrations import wandb as for_wandb

pytestmark = pytest.mark.usefixtures("offline_wandb")

STEPS = [
    torch.tensor([1.0, 1.0, 4.0]),
    torch.tensor([torch.nan]),
    torch.tensor([1e28, -1e28]),
    torch.tensor([1e300], dtype=torch.float64),
]


def train(attach, **options):
    with layerscope.watch(model := torch.nn.Identity(), **options) as monitor:
        attach(monitor)
        for x in STEPS:
            model(x)
            monitor.step()


@pytest.mark.parametrize("live", [True, False])
def test_tensorboard(tmp_path, live):
    if live:
        with for_tensorboard.SummaryWriter(tmp_path / "logs") as writer:
            train(lambda monitor: for_tensorboard.attach(monitor, writer))
    else:
        train(lambda monitor: None, path=tmp_path / "run")
        assert (
            main(
                [
                    "export",
                    str(tmp_path / "run"),
                    "--format",
                    "tensorboard",
                    "-o",
                    str(tmp_path / "logs"),
                ]
            )
            == 0
        )
    events = EventAccumulator(str(tmp_path / "logs"), {"histograms": 0}).Reload()
    assert [(e.step, e.value) for e in events.Scalars("activation/(model)/mean")][:2] == [
        (0, 2),
        (2, 0),
    ]
    assert [e.value for e in events.Scalars("activation/(model)/non_finite")] == [0, 1, 0, 0]
    first = events.Histograms("activation/(model)/values")[0].histogram_value
    assert (first.bucket, first.bucket_limit[0]) == ([2, 0, 0, 0, 0, 0, 1], 1.5)


def test_wandb(tmp_path):
    with wandb.init(dir=tmp_path) as run:
        train(lambda monitor: for_wandb.attach(monitor, run), bins=4096)
        assert run.summary["layerscope/step"] == 3
        assert run.summary["layerscope/activation/(model)/std"] == pytest.approx(2**0.5 * 1e28)
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"log2_magnitudes" in stored.read_bytes()
    assert [row["layerscope/step"] for row in rows_in(stored) if "layerscope/step" in row] == [
        *"0123"
    ]


def test_wandb_from_a_run_directory(run_directory, tmp_path):
    assert (
        main(["export", str(run_directory), "--format", "wandb", "-o", str(tmp_path / "logs")]) == 0
    )
    (stored,) = tmp_path.glob("logs/wandb/offline-run-*/*.wandb")
    assert b"layerscope/gradient/2/std" in stored.read_bytes()


def test_wandb_beside_a_logger_that_defines_every_metric(tmp_path, monkeypatch):
    model = torch.nn.ModuleDict({f"{n}*": torch.nn.Tanh() for n in range(900)})
    with wandb.init(dir=tmp_path) as run:
        run.define_metric("*", step_metric="train/global_step", step_sync=True)
        axes, define = {}, type(run).define_metric

        def note(run, name, step_metric=None):
            axes[name] = step_metric
            return define(run, name, step_metric=step_metric)

        monkeypatch.setattr(type(run), "define_metric", note)
        with layerscope.watch(model) as monitor:
            sum(
                layer(torch.randn(4, requires_grad=True)).sum() for layer in model.values()
            ).backward()
        with pytest.warns(RuntimeWarning, match="std, non_finite, mean for 1,800 of 1,800 sites"):
            for_wandb.log(monitor.history(), run)
        logged = {key for key in run.summary.keys() if key.startswith("layerscope/")}  # noqa: SIM118
    assert len(logged) == 1 + 3 * 1800
    assert {axes[key] for key in logged - {"layerscope/step"}} == {"layerscope/step"}
    assert not any("*" in key for key in logged)


def test_findings_reach_both(tmp_path):
    with for_tensorboard.SummaryWriter(tmp_path / "logs") as writer:
        train(lambda monitor: for_tensorboard.attach(monitor, writer), alerts=True)
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    (event,) = events.Tensors("layerscope/findings/text_summary")
    assert event.step == 1 and b"[non_finite]" in event.tensor_proto.string_val[0]
    with wandb.init(dir=tmp_path) as run:
        train(lambda monitor: for_wandb.attach(monitor, run), alerts=True)
        assert "at step 1" in run.summary["layerscope/findings/non_finite"]
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"layerscope: non_finite at step 1" in stored.read_bytes()


def test_wandb_keeps_the_rows_that_the_script_numbers(tmp_path):
    with wandb.init(dir=tmp_path) as run:
        with layerscope.watch(model := torch.nn.Identity()) as monitor:
            for_wandb.attach(monitor, run, histograms=False)
            for step in range(30):
                model(torch.randn(4))
                monitor.step()
                monitor.flush()
                if step % 10 == 9:
                    run.log({"mine": step}, step=step // 10)
                time.sleep(0.02)
        run.log({"mine": 99}, step=3)
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = rows_in(stored)
    assert [(row["_step"], row["mine"]) for row in rows if "mine" in row] == [
        ("0", "9"),
        ("1", "19"),
        ("2", "29"),
        ("3", "99"),
    ]
    assert [int(row["layerscope/step"]) for row in rows if "layerscope/step" in row] == list(
        range(30)
    )


def test_wandb_merges_the_steps_that_outrun_the_script(tmp_path):
    run = wandb.init(dir=tmp_path)
    with layerscope.watch(model := torch.nn.Identity()) as monitor:
        for_wandb.attach(monitor, run, histograms=False)
        with pytest.warns(RuntimeWarning, match="now merges the steps"):
            for step in range(1000):
                model(torch.tensor([1e6 if step == 555 else 1.0]))
                monitor.step()
            monitor.flush()
    wandb.finish()
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = [row for row in rows_in(stored) if "layerscope/step" in row]
    spans = [
        range(first, int(row.get("layerscope/last_step", first)) + 1)
        for row in rows
        for first in [int(row["layerscope/step"])]
    ]
    assert [step for span in spans for step in span] == list(range(1000))
    peaks = [float(row["layerscope/activation/(model)/absmax"]) for row in rows]
    assert peaks == [1e6 if 555 in span else 1 for span in spans]


def rows_in(file):
    return [
        {i.key or i.nested_key[0]: i.value_json for i in Record.FromString(one).history.item}
        for one in records_in(file)
    ]


def records_in(file):
    """It is a log of LevelDB's: blocks of 32 KiB, with pieces of records behind 7-byte headers."""
    content, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, part = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if part in (1, 4):
            yield record
            record = b""
