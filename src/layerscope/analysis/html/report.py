"""`report`: one HTML file that works offline."""

from __future__ import annotations

import dataclasses
import json
import os
from importlib.resources import files
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from ...data.history import History
from ...files import local_path, write_atomically
from ..choice import require_records
from ..diagnosis.diagnose import diagnose
from ..diagnosis.findings import Thresholds
from .data import packed_run


def report(
    history: History,
    path: str | os.PathLike[str],
    *,
    compare: History | None = None,
    labels: tuple[str, str] = ("this run", "other run"),
    thresholds: Thresholds | None = None,
) -> Path:
    """Writes the findings, an overview and every layer's curves, with `compare` beside them.

    >>> report(getfixture("history"), getfixture("tmp_path") / "report.html").name
    'report.html'
    """
    histories = [history] if compare is None else [history, compare]
    runs = []
    for one, label in zip(histories, labels, strict=False):
        require_records(one)
        findings = [dataclasses.asdict(finding) for finding in diagnose(one, thresholds)]
        runs.append(packed_run(one, label, len(histories)) | {"findings": findings})
    assets = files(__package__)
    page = Template((assets / "page.html").read_text("utf-8")).substitute(
        style=(assets / "page.css").read_text("utf-8"),
        script=(assets / "page.js").read_text("utf-8"),
        plotly=get_plotlyjs(),
        runs=json.dumps(runs).replace("<", "\\u003c"),  # so that no name can end the script
    )
    target = local_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, lambda draft: draft.write_text(page, "utf-8"), durable=False)
    return target
