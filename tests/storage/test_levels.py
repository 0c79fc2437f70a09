"""A run reads the same through its levels as from its exact steps, and is judged the same."""

import dataclasses
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import layerscope
from layerscope.cli import main
from layerscope.data.checkpoints import Position
from layerscope.data.merging import merge
from layerscope.storage import levels, reader
from layerscope.storage.folder import Directory
from tests.reference import assert_same_history
from tests.storage import runs

STEPS = 2100


def recorded(steps=STEPS, fault=None, at=300, seed=0, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Tanh() if n % 2 else nn.Linear(16, 16) for n in range(8)))
    torch.manual_seed(seed)
    with layerscope.watch(model, **options) as monitor:
        for step in range(steps):
            x = torch.randn(32, 16)
            if fault == "nan" and step == at:
                model[4].weight.data[0, 0] = torch.nan
            elif fault == "dead" and step == at:
                model[2].bias.data.fill_(50)
            elif (fault == "spike" and step == at) or (fault == "loud" and step >= at):
                x *= 100
            loss = model(x).square().mean()
            loss.backward()
            monitor.step(loss=loss)
            model.zero_grad()
    return monitor.history()


@pytest.fixture(scope="module")
def history():
    return recorded()


def cut(history, size):
    stop = int(history.steps[-1]) + 1
    return [
        history.take((history.steps >= at) & (history.steps < at + size))
        for at in range(0, stop, size)
    ]


def files_read(path, **options):
    found = []
    history = layerscope.load(path, progress=lambda files: found.extend(files) or files, **options)
    return history, [file.suffix for file in found]


@pytest.mark.parametrize("seed", range(3))
def test_any_steps_in_any_windows(tmp_path, history, seed):
    choose = random.Random(seed)
    runs.written(tmp_path, cut(history, choose.choice([7, 100, 700])))
    assert files_read(tmp_path, window=128)[1].count(".parquet") == 0
    for _ in range(8):
        start = choose.randrange(STEPS)
        steps, window = (
            (start, start + choose.randrange(1, STEPS)),
            choose.choice([1, 5, 16, 48, 1024]),
        )
        got = layerscope.load(tmp_path, steps=steps, window=window)
        want = history.select(steps=steps).coarsen(window)
        assert_same_history(got, want)
        np.testing.assert_allclose(got.scalars["loss"], want.scalars["loss"])
        assert got["0", "activation"][-1].largest == want["0", "activation"][-1].largest
    assert len(pd.read_parquet(tmp_path)) == history.table.size


@pytest.mark.parametrize("steps", [slice(None, None, -2), range(9, 0, -1), (-5, None)])
def test_steps_cannot_be_selected_backwards(history, steps):
    with pytest.raises(ValueError, match="no negative bound or stride"):
        history.select(steps=steps)


def test_levels_are_small_and_derived(tmp_path, history):
    runs.written(tmp_path, cut(history, 700))
    added, exact = (
        sum(f.stat().st_size for f in tmp_path.glob(g)) for g in ("_levels/*", "*.parquet")
    )
    assert 0 < added < exact / 4
    want = layerscope.load(tmp_path, window=128)
    for file in (tmp_path / "_levels").iterdir():
        file.write_bytes(file.read_bytes()[:-20])
    got = layerscope.load(tmp_path, window=128)  # silently, since it has lost nothing
    assert_same_history(got, want)
    assert not got.unread
    shutil.rmtree(tmp_path / "_levels")
    assert_same_history(layerscope.load(tmp_path, window=128), want)


def test_a_slow_run_leaves_few_files_and_changes_none(tmp_path, history):
    directory, seen = runs.written(tmp_path, [], close=False), {}
    for part in cut(history.select(steps=(0, 100)), 1):
        directory.write(part)
        for file in tmp_path.glob("*.parquet"):
            assert seen.setdefault(file.name, file.read_bytes()) == file.read_bytes()
        assert len(list(tmp_path.glob("*.parquet"))) < 16
    assert_same_history(layerscope.load(tmp_path), history.select(steps=(0, 100)))


def test_a_rollback_outdates_the_levels(tmp_path, history):
    directory = runs.written(tmp_path, cut(history, 700))
    stale = {file: file.read_bytes() for file in (tmp_path / "_levels").iterdir()}
    other = recorded(seed=1).select(steps=(1000, None))
    directory.rewind(Position(1000))
    directory.write(other)
    for file, content in stale.items():  # as a `compact` beside the job might
        file.write_bytes(content)
    want = merge([history.select(steps=(0, 1000)), other], 128)
    assert_same_history(layerscope.load(tmp_path, window=128), want)


def where(findings):
    return [(f.code, f.name, f.kind, f.step, f.rank) for f in findings if f.severity != "info"]


@pytest.mark.parametrize("fault", [None, "nan", "dead", "spike", "loud"])
@pytest.mark.parametrize("at", [300, 1024])
@pytest.mark.slow
def test_a_finding_is_the_same_in_any_windows(tmp_path, fault, at):
    exact = recorded(1300, fault, at, path=tmp_path)
    want = where(layerscope.diagnose(exact))
    assert [one[3] for one in want[:1]] == ([at] if fault else [])
    for window in (4, 128, 1024):
        assert where(layerscope.diagnose(layerscope.load(tmp_path, window=window))) == want


@pytest.fixture(scope="module")
def many_ranks(tmp_path_factory):
    """Rank 37 of 100 gets loud inputs from step 333 on."""
    root = tmp_path_factory.mktemp("ranks")
    runs.written(root / "one", [recorded(700)])
    runs.linked(root / "one", root / "run", set(range(100)) - {37})
    runs.written(root / "run", [recorded(700, "loud", 333)], 37, 100)
    return root / "run"


@pytest.mark.slow
def test_an_odd_rank_is_named_before_and_after_compaction(many_ranks, tmp_path, capsys):
    run = Path(shutil.copytree(many_ranks, tmp_path / "run"))
    want = layerscope.load(run, window=256)
    for _ in range(2):
        history = layerscope.load(run, window=128)
        assert where(layerscope.diagnose(history))[0] == ("odd_rank", "0", "activation", 333, 37)
        assert 37 in dict(reader.RunReader(run).by_rank(history))
        assert main(["compact", str(run)]) == 0
    assert "nothing to do" in capsys.readouterr().out
    got, suffixes = files_read(run, window=256)
    assert_same_history(got, want)
    assert suffixes == [".pq"]


def test_an_expensive_merge_is_cached_if_the_run_is_writable(many_ranks, tmp_path, monkeypatch):
    run = Path(shutil.copytree(many_ranks, tmp_path / "run"))
    with monkeypatch.context() as patch:
        patch.setattr(Directory, "_put", lambda *_: os.open("/", os.O_WRONLY))
        want, suffixes = files_read(run, steps=(0, 400))
    assert len(suffixes) == len(files_read(run, steps=(0, 400))[1]) == 100
    got, suffixes = files_read(run, steps=(0, 400))
    assert (got, suffixes, got.odd_ranks[37].step) == (want, [".pq"], 333)


@pytest.mark.slow
def test_compact_can_be_killed_and_run_again(many_ranks, tmp_path):
    run = Path(shutil.copytree(many_ranks, tmp_path / "run"))
    shutil.rmtree(run / "_levels")
    with subprocess.Popen([sys.executable, "-m", "layerscope", "compact", run]) as process:
        while not list(run.glob("_levels/*.pq")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert main(["compact", str(run)]) == 0
    assert_same_history(layerscope.load(run, window=128), layerscope.load(many_ranks, window=128))


@pytest.mark.slow
def test_compact_on_a_dask_cluster(many_ranks, tmp_path):
    from distributed import LocalCluster

    run = Path(shutil.copytree(many_ranks, tmp_path / "run"))
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster:
        assert main(["compact", str(run), "--cluster", cluster.scheduler_address]) == 0
    got, suffixes = files_read(run, window=128)
    assert_same_history(got, layerscope.load(many_ranks, window=128))
    assert suffixes == [".pq"]


@pytest.mark.parametrize("name", ["run-v1", "run-v2"])
def test_older_versions_can_be_compacted(tmp_path, monkeypatch, name):
    from concurrent.futures import ThreadPoolExecutor

    source = Path(__file__).parents[1] / "fixtures" / name
    run = Path(shutil.copytree(source, tmp_path / "run"))
    monkeypatch.setattr(levels, "MIN_ROWS_SAVED", 1)
    monkeypatch.setattr(levels.missing_pieces, "__defaults__", (1,))
    monkeypatch.setattr("layerscope.storage.compaction._executor", lambda _: ThreadPoolExecutor(1))
    assert main(["compact", str(run)]) == 0
    got, suffixes = files_read(run, window=1024)
    assert_same_history(got, layerscope.load(source).coarsen(1024))
    assert (suffixes, layerscope.load(run)) == ([".pq"], layerscope.load(source))


@pytest.mark.parametrize("change", ["join", "rollback"])
def test_a_file_that_moves_during_a_read_is_read_again(tmp_path, history, change):
    parts = cut(history.select(steps=(0, 16)), 1)
    directory = runs.written(tmp_path, parts[:15], close=False)

    def meanwhile(files):
        if len(files) == 15 and change == "join":
            directory.write(parts[15])
        elif len(files) == 15:
            directory.rewind(Position(9))
        return files

    got = layerscope.load(tmp_path, progress=meanwhile)
    assert_same_history(got, history.select(steps=(0, 15 if change == "join" else 9)))


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_a_sync_that_fails_once_doubles_nothing(tmp_path, monkeypatch, code):
    sync, failures = os.fsync, []

    def failing(descriptor):
        if os.path.isdir(f"/proc/self/fd/{descriptor}") and failures:
            raise failures.pop()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    with (
        warnings.catch_warnings(record=True),
        layerscope.watch(model := nn.Identity(), path=tmp_path, channels=True) as monitor,
    ):
        warnings.simplefilter("always")
        for step in range(6):
            model(torch.ones(2, 3))
            monitor.step()
            failures += [OSError(code, "no")] * (step == 2)
            monitor.flush()
    history = layerscope.load(tmp_path)
    assert history["", "activation"].count.tolist() == [6] * 6
    assert history.channels["", "activation"].count.tolist() == [12] * 3
    assert len(pd.read_parquet(tmp_path)) == 6


def test_foreign_files_are_ignored_and_named(tmp_path):
    def train(steps, state=None):
        with layerscope.watch(model := nn.Identity(), path=tmp_path, channels=True) as monitor:
            if state:
                monitor.load_state_dict(state)
            for _ in range(steps):
                model.train()(torch.ones(2, 3))
                monitor.step()
            model.eval()(torch.ones(2, 3))
            return monitor.state_dict()

    state = train(3)
    for file in [*tmp_path.glob("_ch*/*.pq"), *tmp_path.glob("*.parquet")]:
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    (tmp_path / "_checkpoints/rank00000-evaluation-abcdef-3-0.pq").symlink_to("nowhere")
    with pytest.warns(RuntimeWarning, match="ignoring") as told:
        train(2, state)
        history = layerscope.load(tmp_path)
    text = " ".join(str(one.message) for one in told)
    assert all(part in text for part in ("(1).pq", "(1).parquet", "abcdef", "_channels"))
    assert history["", "activation"].count.tolist() == [6] * 5
    assert history.channels["", "activation"].count.tolist() == [10] * 3


def test_every_flipped_bit_in_a_footer_is_noticed(tmp_path, history):
    some = dataclasses.replace(history.select("0", steps=(0, 6)), about={})
    runs.written(tmp_path, cut(some, 2))
    file = sorted(tmp_path.glob("*.parquet"))[1]
    content, choose = file.read_bytes(), random.Random(0)
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    key = content.index(b'{"checksum"')
    for at in [*choose.sample(range(start, len(content)), 150), *range(key, key + 40), -5, -6]:
        flipped = bytearray(content)
        flipped[at] ^= 1 << choose.randrange(8)
        file.write_bytes(flipped)
        with pytest.warns(RuntimeWarning, match=file.name):
            got = layerscope.load(tmp_path)
        assert (got.steps.tolist(), got.unread) == ([0, 1, 4, 5], (file.name,))


def test_a_partly_read_run_is_not_called_healthy(tmp_path, history):
    runs.written(tmp_path, cut(history.select(steps=(0, 90)), 30))
    assert "Nothing unusual" in layerscope.report(layerscope.load(tmp_path)).html
    sorted(tmp_path.glob("*.parquet"))[1].unlink()
    with pytest.warns(RuntimeWarning, match="lacks steps 30 to 59"):
        got = layerscope.load(tmp_path)
    assert [finding.code for finding in layerscope.diagnose(got)] == ["unread"]
    assert "Nothing unusual" not in layerscope.report(got).html
