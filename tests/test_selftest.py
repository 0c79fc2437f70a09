import json

import layerscope
from layerscope import cli
from layerscope.kernels.dispatch import RowWriter
from layerscope.selftest import command


def test_it_checks_the_cpu_and_says_so(capsys):
    assert cli.main(["selftest", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    results = {check["check"]: check["result"] for check in found["checks"]}
    assert (found["version"], found["ok"], found["info"]) == (1, True, layerscope.info())
    assert [results[name] for name in ("dtypes", "compile", "step cost")] == ["ok"] * 3
    if {check["device"] for check in found["checks"]} == {"cpu"}:
        assert results["CUDA graph"] == "skipped"
        assert "only the CPU was checked" in found["scope"]


def test_a_kernel_that_drops_a_value_fails_it(capsys, monkeypatch):
    add = RowWriter.add
    monkeypatch.setattr(RowWriter, "add", lambda self, x, *rest: add(self, x.flatten()[1:], *rest))
    for name in command._SLOW:
        monkeypatch.delitem(command._CHECKS, name)
    assert cli.main(["selftest"]) == 1
    lines = capsys.readouterr().out.splitlines()
    failed = {line.split()[1] for line in lines if line.startswith("cpu") and " failed " in line}
    assert failed == {"dtypes", "layouts", "edges", "training"}
