import json
import subprocess
import sys

import pandas as pd
import pytest
import torch

import layerscope
from layerscope.cli import main


@pytest.fixture
def command(capsys):
    def run(*words):
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


def test_summary_and_info(command, run_directory):
    status, output, _ = command(
        "summary", run_directory, "--kind", "gradient", "--name", "[01]", "--steps", "2:"
    )
    assert status == 0
    assert [line.split()[:3] for line in output.splitlines()[2:]] == [
        [n, "gradient", "512"] for n in "10"
    ]
    assert "steps: 0 to 5" in command("info", run_directory)[1]
    assert f"cpu: {layerscope.info()['cpu']}" in command("info")[1]


def test_diagnose_fails_on_errors_in_a_live_run(command, run_directory, tmp_path):
    assert command("diagnose", run_directory)[0] == 0
    assert "[dead]" in command("diagnose", run_directory, "--threshold", "dead_share=0.1")[1]
    with layerscope.watch(model := torch.nn.ReLU(), path=tmp_path / "live") as monitor:
        model(torch.tensor([torch.nan]))
        monitor.step()
        monitor.flush()
        status, output, _ = command("diagnose", tmp_path / "live", "--json")
    assert (status, json.loads(output)[0]["code"]) == (1, "non_finite")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_export(command, run_directory, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("layerscope.integrations.export._CELLS", 24)
    assert command("export", run_directory, "-o", path := tmp_path / f"out.{suffix}")[0] == 0
    read = {
        "csv": pd.read_csv,
        "jsonl": lambda p: pd.read_json(p, lines=True),
        "parquet": pd.read_parquet,
    }
    assert sorted(read[suffix](path)["std"]) == pytest.approx(
        sorted(layerscope.load(run_directory).to_pandas()["std"])
    )


def test_reading_a_run_needs_no_torch(run_directory, tmp_path):
    code = (
        "import sys; sys.modules['torch'] = None; from layerscope.cli import main; sys.exit(main())"
    )
    words = ["report", run_directory, "--compare", run_directory, "-o", tmp_path / "r.html"]
    subprocess.run([sys.executable, "-c", code, *words], check=True)
    assert "Plotly.react" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("summary nowhere", "does not exist"),
        ("info .", "holds no layerscope run"),
        ("diagnose run --threshold x=1", "NAME=NUMBER"),
        ("report run --rank 3", "no rank 3"),
        ("summary run --steps 70:", "no records"),
        ("export run -o table.xls", "cannot tell the format"),
    ],
)
def test_a_mistake_gets_one_line(command, run_directory, monkeypatch, words, cause):
    monkeypatch.chdir(run_directory.parent)
    status, output, errors = command(*words.split())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
