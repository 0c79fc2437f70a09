"""The Python examples of a page run in order, as one program.

Those that import another framework form a second program, which runs in tests/integrations or
tests/frameworks. tests/running/test_documented_commands.py covers the shell examples.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import layerscope

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
FRAMEWORK = r"^(import|from) .*\b(deepspeed|keras|lightning|tensorboard|transformers|wandb)\b"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def programs(with_frameworks):
    """Return the program of each page that has one."""
    found = {}
    for page in PAGES:
        for block in blocks(page, "python"):
            if bool(re.search(FRAMEWORK, block, re.M)) == with_frameworks:
                found[page] = found.get(page, "") + block
    return found


def run_examples(page):
    exec(compile(programs(with_frameworks=False)[page], page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", programs(with_frameworks=False))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_a_tested_example_or_output(page):
    opening_fences = re.findall(r"^ *```.*", PAGES[page].read_text("utf-8"), re.M)[::2]
    assert set(opening_fences) <= {"```python", "```sh", "```console", "```text"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", PAGES[page].read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [h.lower().replace(" ", "-") for h in headings]


def test_the_reference_has_every_public_name_and_the_guide_every_threshold():
    reference, guide = (PAGES[p].read_text("utf-8") for p in ("reference.md", "diagnosis.md"))
    assert [name for name in layerscope.__all__ if f"`{name}" not in reference] == []
    listed = re.findall(r"^\| `(\w+)` \| ([\d.e-]+) \|", guide, re.M)
    assert {name: float(value) for name, value in listed} == vars(layerscope.Thresholds())


def test_the_first_command_says_what_the_readme_shows(tmp_path):
    """The step, the block and the pass in which it overflows depend on the processor."""
    command = [sys.executable, "-m", "layerscope", "run", "--stop", ROOT / "examples/train.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    sentence = r"layerscope: error \[non_finite\] NaN in the \w+ (pass, in|of) layer blocks\.\d"
    for text in (said, PAGES["README.md"].read_text("utf-8")):
        assert re.search(sentence, text), text
    assert len(list(tmp_path.glob("layerscope-runs/*/_report.html"))) == 1
