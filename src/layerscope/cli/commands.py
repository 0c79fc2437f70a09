"""What each command does."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import layerscope

from ..data.history import History
from .parser import FORMATS


def _load(options: argparse.Namespace, run: Path, fit: bool = True) -> History:
    history = layerscope.load(
        run,
        rank=options.rank,
        mode=options.mode,
        name=options.name or "*",
        kind=options.kind,
        steps=options.steps,
        window=options.window if options.window is not None else "auto" if fit else 1,
        progress=functools.partial(tqdm, desc="reading", unit=" files", delay=1, leave=False),
    )
    if not history:
        raise ValueError(f"{run} has no records in {history.mode} mode among those sites and steps")
    if options.window is None and (history.steps < history.last_steps).any():
        print(
            "layerscope: some steps are merged into windows; narrow with --steps", file=sys.stderr
        )
    return history


def _thresholds(options: argparse.Namespace) -> layerscope.Thresholds:
    defaults = dataclasses.asdict(layerscope.Thresholds())
    given: dict[str, Any] = {}
    for name, _, value in (text.partition("=") for text in options.threshold):
        try:
            given[name] = (int if name == "patience" else float)(value)
            defaults.pop(name)
        except (KeyError, ValueError):
            raise ValueError(
                f"expected NAME=NUMBER with a name among {', '.join(defaults)}"
            ) from None
    return layerscope.Thresholds(**given)


def summary(options: argparse.Namespace) -> None:
    print(_load(options, options.run).described(None))


def diagnose(options: argparse.Namespace) -> int:
    findings = layerscope.diagnose(
        _load(options, options.run), _thresholds(options), formats=options.format
    )
    _print(findings, options.json)
    return int(any(finding.severity == "error" for finding in findings))


def compare(options: argparse.Namespace) -> int:
    if any(options.run.glob("*.safetensors")):
        errors = layerscope.load_capture(options.run).errors(layerscope.load_capture(options.other))
        _print(errors, options.json)
        return int(any(error.max_abs != 0 for error in errors))
    findings = layerscope.compare(_load(options, options.run), _load(options, options.other))
    _print(findings, options.json)
    return int(any(finding.severity != "info" for finding in findings))


def _print(found: Sequence[Any], as_json: bool) -> None:
    print(json.dumps([dataclasses.asdict(one) for one in found], indent=2) if as_json else found)


def report(options: argparse.Namespace) -> None:
    history, other = (run and _load(options, run) for run in (options.run, options.compare))
    labels = str(options.run), str(options.compare)
    print(
        layerscope.report(
            history, options.output, compare=other, labels=labels, thresholds=_thresholds(options)
        )
    )


def export(options: argparse.Namespace) -> None:
    from ..integrations import export as exporting

    form = options.format or options.output.suffix.lstrip(".").lower()
    if form not in FORMATS:
        raise ValueError(
            f"cannot tell the format of {options.output}; pass --format with one of "
            f"{', '.join(FORMATS)}"
        )
    exporting.export(
        _load(options, options.run, fit=False),
        options.output,
        form,
        functools.partial(tqdm, desc="writing", delay=1, leave=False),
    )
    print(options.output)


def info(options: argparse.Namespace) -> None:
    from ..storage.reader import facts

    for name, value in (facts(options.run) if options.run else layerscope.info()).items():
        print(
            f"{name}: {', '.join(map(str, value)) or 'none' if isinstance(value, list) else value}"
        )


def bench(options: argparse.Namespace) -> None:
    from ..bench import command

    command.run(options)


def selftest(options: argparse.Namespace) -> int:
    from ..selftest import command

    return command.run(options.json, options.compile_for)
