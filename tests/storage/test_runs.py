import itertools
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import layerscope
from layerscope.storage.folder import Directory
from layerscope.urls import without_credentials
from tests.reference import assert_same_history, assert_summarizes

ODD_NAME = "a/é'\"<b>"


def model_and_monitor(path, **options):
    model = nn.ModuleDict({"x": nn.Identity(), ODD_NAME: nn.Tanh(), "unused": nn.ReLU()})
    return model, layerscope.watch(model, kinds="activation", path=path, **options)


def data(step):
    return torch.tensor([step, step + 0.5, 0, -1e-9, torch.nan if step == 3 else 1])


def run(model, monitor, steps):
    for step in steps:
        model["x"](data(step))
        if step % 2:
            model[ODD_NAME](data(step))
        monitor.step()


def written(path, flushes=(3, 6, 9)):
    model, monitor = model_and_monitor(path)
    with monitor:
        for start, stop in zip((0, *flushes), flushes, strict=False):
            run(model, monitor, range(start, stop))
            monitor.flush()
        model.eval()["x"](data(100))
    return monitor


def test_what_is_loaded_is_what_was_recorded(tmp_path):
    monitor = written(tmp_path)
    for mode in (None, "eval"):
        loaded, kept = layerscope.load(tmp_path, mode=mode), monitor.history(mode)
        assert loaded == kept
        assert (list(loaded), loaded.silent, loaded.module_types) == (
            list(kept),
            kept.silent,
            kept.module_types,
        )
        np.testing.assert_array_equal(loaded.steps, kept.steps)


def test_the_fixture_of_format_version_1():
    history = layerscope.load(Path(__file__).parents[1] / "fixtures/run-v1")
    assert history.steps.tolist() == list(range(9))
    assert history.silent == [("unused", "activation")]
    for step in range(9):
        assert_summarizes(history["x", "activation"][step], data(step), has_place=False)
    assert history[ODD_NAME, "activation"].count.tolist() == [0, 5] * 4 + [0]


def test_pandas_and_duckdb_read_the_files_as_they_are(tmp_path):
    import duckdb  # here, so that `make test-gpu` can collect this file without it

    monitor = written(tmp_path)
    table = pd.read_parquet(tmp_path).query("mode == 'train'").drop(columns="rank")
    order = ["name", "step"]
    pd.testing.assert_frame_equal(
        table.sort_values(order, ignore_index=True),
        monitor.history().to_pandas().sort_values(order, ignore_index=True),
        check_dtype=False,
    )
    query = "select max(mean), sum(nans), sum(list_sum(hist)) "
    query += f"from '{tmp_path}/*.parquet' where name = 'x'"
    assert duckdb.sql(query).fetchall() == [(pytest.approx(201.5 / 5), 1, 49)]


def test_selecting_and_windows(tmp_path):
    whole = written(tmp_path).history()
    assert_same_history(
        layerscope.load(tmp_path, name="x", steps=range(2, 7)), whole.select("x", steps=(2, 7))
    )
    assert_same_history(layerscope.load(tmp_path, window=4), whole.coarsen(4))
    assert layerscope.load(tmp_path, window="auto") == whole
    assert not layerscope.load(tmp_path, steps=(50, None))
    for options, message in [
        ({"name": "y"}, "no site"),
        ({"rank": 2}, "no rank 2"),
        ({"window": 0}, "window"),
        ({"steps": 3}, "steps must"),
    ]:
        with pytest.raises(ValueError, match=message):
            layerscope.load(tmp_path, **options)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        layerscope.load(tmp_path / "nowhere")


def test_every_step_reaches_the_disk_past_the_memory_budget(tmp_path):
    model, monitor = model_and_monitor(tmp_path, history_bytes=50_000, buffer_bytes=20_000)
    with monitor:
        run(model, monitor, range(600))
    assert len(monitor.history().steps) < 50
    assert layerscope.load(tmp_path).steps.tolist() == list(range(600))


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped"])
def test_a_damaged_file_is_named_and_the_rest_loads(tmp_path, damage):
    written(tmp_path)
    file = sorted(tmp_path.glob("*.parquet"))[1]
    content = bytearray(file.read_bytes())
    column = pq.read_metadata(file).row_group(0).column(8)
    content[column.data_page_offset + column.total_compressed_size - 3] ^= 1
    file.write_bytes({"cut": content[:500], "empty": b"", "flipped": content}[damage])
    with pytest.warns(RuntimeWarning, match=file.name):
        assert layerscope.load(tmp_path).steps.tolist() == [0, 1, 2, 6, 7, 8]


def test_a_newer_format_is_refused(tmp_path):
    written(tmp_path)
    file = next(tmp_path.glob("*.parquet"))
    pq.write_table(
        pq.read_table(file).replace_schema_metadata({"layerscope": json.dumps({"version": 5})}),
        file,
    )
    with pytest.raises(ValueError, match=r"format version 5.*upgrade"):
        layerscope.load(tmp_path)


def test_a_restarted_job_continues_from_its_checkpoint(tmp_path):
    model, monitor = model_and_monitor(tmp_path)
    with monitor:
        run(model, monitor, range(4))
        state = json.loads(json.dumps(monitor.state_dict()))
        run(model, monitor, [77, 78, 79])  # after the checkpoint, and so to be done again
    model, monitor = model_and_monitor(tmp_path)
    with monitor:
        monitor.load_state_dict(state)
        run(model, monitor, [4, 5, 66])
        monitor.load_state_dict({"step": 6})  # a rollback within one process, and one file
        run(model, monitor, [6, 7, 8])
    assert monitor.history().steps.tolist() == [4, 5, 6, 7, 8]
    assert layerscope.load(tmp_path) == written(tmp_path.parent / "unbroken").history()
    assert len(pd.read_parquet(tmp_path).query("name == 'x'")) == 9
    set_aside = pd.concat(map(pd.read_parquet, (tmp_path / "_superseded").iterdir()))
    assert sorted(set_aside.query("name == 'x'")["max"]) == [66.5, 77.5, 78.5, 79.5]


def test_an_existing_run_is_never_overwritten(tmp_path):
    written(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    model, monitor = model_and_monitor(tmp_path)
    with pytest.raises(FileExistsError, match="load_state_dict"), monitor:
        run(model, monitor, range(2))
    with (
        model_and_monitor(tmp_path, bins=7)[1] as other,
        pytest.raises(ValueError, match="different edges"),
    ):
        other.load_state_dict({"step": 2})
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_disk_that_fails_warns_and_catches_up(tmp_path):
    model, monitor = model_and_monitor(tmp_path / "run")
    with monitor:
        monitor.step()
        monitor.flush()  # which waits for the first sign of life
        run(model, monitor, range(2))
        shutil.rmtree(tmp_path / "run")
        (tmp_path / "run").touch()
        with pytest.warns(RuntimeWarning, match="cannot write"):
            monitor.flush()
        run(model, monitor, range(2, 5))
        (tmp_path / "run").unlink()
    assert layerscope.load(tmp_path / "run") == monitor.history()


def test_a_hung_disk_does_not_stop_the_training(tmp_path, monkeypatch):
    released, write = threading.Event(), Directory.write
    monkeypatch.setattr("layerscope.recording.session._LEAST_BACKLOG_BYTES", 0)
    monkeypatch.setattr("layerscope.recording.background._WRITE_FROM_BYTES", 0)
    monkeypatch.setattr(Directory, "write", lambda *a: (released.wait(), write(*a)))
    model, monitor = model_and_monitor(tmp_path, history_bytes=50_000, buffer_bytes=5_000)
    with monitor:
        with pytest.warns(RuntimeWarning, match="does not keep up"):
            run(model, monitor, range(400))
            monitor.history()
        released.set()
    assert_summarizes(
        layerscope.load(tmp_path)["x", "activation"].total(), [data(s) for s in range(400)]
    )


JOB = """
import resource, signal, sys, time, torch, layerscope
from layerscope.recording import background
background.PERIOD = float(sys.argv[2])
model = torch.nn.Identity()
monitor = layerscope.watch(model, path=sys.argv[1])
def train(steps):
    for step in range(steps):
        model(torch.full((4,), float(step)))
        monitor.step()
"""


def job(path, code, period="0.02", **options):
    return subprocess.Popen([sys.executable, "-c", JOB + code, path, period], text=True, **options)


def wait_for_step(path, step):
    deadline = time.monotonic() + 120
    while not (list(path.glob("*.parquet")) and layerscope.load(path).steps[-1] >= step):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("code", "step"),
    [("train(10**7)", 3000), ("train(5); time.sleep(600)", 4)],
    ids=["busy", "hung"],
)
def test_reading_a_live_run_and_killing_it(tmp_path, code, step):
    with job(tmp_path, code) as process:
        try:
            wait_for_step(tmp_path, step)
        finally:
            process.send_signal(signal.SIGKILL)
    means = layerscope.load(tmp_path)["", "activation"].mean
    assert means.tolist() == list(range(len(means)))
    assert len(means) > step


def test_a_job_that_never_closes_still_writes_at_exit(tmp_path):
    assert job(tmp_path, "train(300)", period="600").wait() == 0
    assert len(layerscope.load(tmp_path).steps) == 300


def test_a_full_disk(tmp_path):
    code = "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100));"
    code += "train(50); monitor.flush(); train(5); print('done')"
    output, errors = job(
        tmp_path, code, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ).communicate()
    assert output == "done\n"
    assert "cannot write" in errors
    assert [file.suffix for file in tmp_path.iterdir()] == [".json"]


def test_steps_reach_the_disk_where_the_timer_may_not_use_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr("layerscope.recording.background.PERIOD", 0.05)
    monkeypatch.setattr("layerscope.kernels.streams.Streams.prepare_thread", lambda self: False)
    monkeypatch.setattr("layerscope.recording.session.PERIOD", 0.05)
    with layerscope.watch(model := nn.Identity(), path=tmp_path) as monitor:
        for _ in range(200):  # fewer than fill a buffer
            model(torch.ones(2))
            monitor.step()
            time.sleep(0.05)
            if list(tmp_path.glob("*.parquet")):
                break
        assert layerscope.load(tmp_path).steps[0] == 0


def test_a_job_that_closes_before_its_first_step_ends_exits_quietly(tmp_path):
    code = (
        "import sys, torch, layerscope\n"
        "with layerscope.watch(m := torch.nn.ReLU(), path=sys.argv[1]): m(torch.ones(2))"
    )
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (result.returncode, "layerscope" in result.stderr) == (0, False), result.stderr
    assert layerscope.load(tmp_path).steps.tolist() == [0]


def test_a_file_url_is_a_local_directory(tmp_path):
    written(url := (tmp_path / "a run").as_uri())
    assert layerscope.load(url) == layerscope.load(tmp_path / "a run")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("abfs://container@account.dfs.core.windows.net/run", None),
        ("hdfs://namenode:8020/runs/llama@v2", None),
        ("hdfs://me@namenode/runs/a#1", None),
        ("gs://bucket/runs/llama@v2", None),
        ("s3://bucket/12:30@v2", None),
        ("s3://key:secret@bucket/llama%40v2?session_token=secret", "s3://bucket/llama%40v2"),
        ("s3://key:12/se?cret@bucket/llama", "s3://bucket/llama"),
        ("s3://key:se[cret@bucket/run", "s3://bucket/run"),
        ("s3://key:se@cret@bucket/run", "s3://bucket/run"),
        ("abfs://account:12/secret==@container/run", "abfs://container/run"),
        ("abfs://account:/secret==@container/run", "abfs://container/run"),
        ("abfs://account@127.0.0.1:10000/c/run?sig=secret", "abfs://account@127.0.0.1:10000/c/run"),
    ],
)
def test_only_secrets_are_removed_from_a_url(url, shown):
    assert without_credentials(url) == (shown or url)


def test_no_part_of_an_unescaped_password_is_shown():
    for separators in itertools.product("@/?#:[", repeat=3):
        password = "xx{}yy{}zz{}ww".format(*separators)
        shown = without_credentials(f"s3://key:{password}@bucket/run?token=tt")
        assert shown in ("s3://bucket/run", "s3://…"), password


def test_a_url_is_refused_if_the_end_of_its_password_is_unclear():
    url = "s3://key:p@tail/end@bucket/run?region=none&endpoint_override=127.0.0.1:1"
    for use in (layerscope.load, lambda url: layerscope.watch(nn.ReLU(), path=url)):
        with pytest.raises(ValueError, match=r"^cannot open s3://…: .* as %40 "):
            use(url)
