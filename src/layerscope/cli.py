"""The `layerscope` command."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import layerscope

from .data.history import MODES, History
from .data.sites import KINDS, checked_kinds
from .files import local_path
from .notices import first_line


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0; 1 if `diagnose` or `selftest` found an error; 2 if the work could not be done."""
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(str(message), sys.stderr)
        try:
            return options.run_command(options) or 0
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except (OSError, ValueError, TypeError, MemoryError, ImportError) as error:
            print(f"layerscope: {first_line(error)}", file=sys.stderr)
            return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "layerscope", description="Reads a run, live or finished, or measures what watching costs."
    )
    parser.add_argument("--version", action="version", version=layerscope.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    choice = argparse.ArgumentParser(add_help=False)
    choice.add_argument("run", type=_path, help="the directory given to watch(path=...)")
    choice.add_argument("--name", action="append", help="a site's name or a glob; may be repeated")
    choice.add_argument("--kind", action="append", choices=KINDS)
    choice.add_argument("--steps", type=_steps, metavar="START:STOP")
    choice.add_argument("--rank", type=int, help="one rank alone; by default all are merged")
    choice.add_argument("--mode", choices=MODES)
    choice.add_argument("--window", type=int, help="steps that merge into one entry")

    def command(
        function: object, name: str, text: str, on_run: bool = True
    ) -> argparse.ArgumentParser:
        made = commands.add_parser(
            name, help=text, description=text, parents=[choice] if on_run else []
        )
        made.set_defaults(run_command=function)
        return made

    command(_summary, "summary", "print each site's totals")
    diagnose = command(_diagnose, "diagnose", "say what went wrong; exit with 1 on an error")
    diagnose.add_argument("--json", action="store_true")
    diagnose.add_argument(
        "--format",
        action="append",
        default=[],
        help="also say what float16, float8_e4m3 or float8_e5m2 would lose",
    )
    compare = command(_compare, "compare", "say where two runs, or two captures, part")
    compare.add_argument("other", type=_path)
    compare.add_argument("--json", action="store_true")
    report = command(_report, "report", "write an HTML report")
    report.add_argument("-o", "--output", type=_path, default=Path("report.html"))
    report.add_argument(
        "--compare", type=_path, metavar="RUN", help="a second run to show beside it"
    )
    for one in (diagnose, report):
        one.add_argument("--threshold", action="append", default=[], metavar="NAME=VALUE")
    export = command(_export, "export", "write a table, or logs for a dashboard")
    export.add_argument(
        "-o", "--output", type=_path, required=True, help="a file, or a directory for logs"
    )
    export.add_argument("--format", choices=_FORMATS, help="by default the output's suffix")
    info = command(_info, "info", "print the kernels in use, or what a run holds", on_run=False)
    info.add_argument("run", type=_path, nargs="?")
    _add_bench_arguments(command(_bench, "bench", "measure what watching costs here", on_run=False))
    selftest = command(
        _selftest, "selftest", "check this installation on this machine's devices", on_run=False
    )
    selftest.add_argument("--json", action="store_true")
    selftest.add_argument(
        "--compile-for",
        action="append",
        default=[],
        metavar="sm_90",
        help="only build every CUDA kernel for this architecture, with no device; may be repeated",
    )
    return parser


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    bench.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="kernel, transformer, cnn or tiny (by default all), or FILE.py:FUNCTION for a "
        "function that returns your model and a step(model)",
    )
    bench.add_argument("--device", help="for the built-in workloads; by default a GPU, if any")
    bench.add_argument("--modules", action="append", help="a name or glob; by default all leaves")
    bench.add_argument(
        "--kinds", type=_kinds, default=("activation", "gradient"), help="separated by commas"
    )
    bench.add_argument("--every", type=_every, default=1, metavar="N", help=_EVERY)
    bench.add_argument(
        "--resolution",
        type=float,
        metavar="SHARE",
        help="measure until the added time is known to this, such as 0.0025, within --seconds",
    )
    bench.add_argument("--channels", action="store_true", help="also with channels=True")
    bench.add_argument("--compiled", action="store_true", help="also under torch.compile")
    bench.add_argument("--peers", action="store_true", help="also plain torch and other tools")
    bench.add_argument("--seconds", type=float, default=10, help="to measure each workload for")
    bench.add_argument("--json", type=_path, metavar="FILE", help="also write the results there")


_FORMATS = ("csv", "jsonl", "parquet", "tensorboard", "wandb")
_EVERY = "record one step in N; or auto; or intervals by glob, such as 'blocks.?=1,*=16'"


def _kinds(text: str) -> tuple[str, ...]:
    try:
        return checked_kinds(text.replace(",", " ").split())
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _every(text: str) -> int | str | dict[str, int]:
    try:
        if "=" in text:
            pairs = (item.rpartition("=") for item in text.split(","))
            return {glob.strip(): int(interval) for glob, _, interval in pairs}
        return text if text == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected to {_EVERY}; got {text!r}") from None


def _path(text: str) -> Path:
    try:
        return local_path(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _steps(text: str) -> slice:
    try:
        start, stop = (int(part) if part else None for part in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected START:STOP, such as 100:200, got {text!r}"
        ) from None
    return slice(start, stop)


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


def _summary(options: argparse.Namespace) -> None:
    print(_load(options, options.run).described(None))


def _diagnose(options: argparse.Namespace) -> int:
    findings = layerscope.diagnose(
        _load(options, options.run), _thresholds(options), formats=options.format
    )
    _print(findings, options.json)
    return int(any(finding.severity == "error" for finding in findings))


def _compare(options: argparse.Namespace) -> int:
    if any(options.run.glob("*.safetensors")):
        errors = layerscope.load_capture(options.run).errors(layerscope.load_capture(options.other))
        _print(errors, options.json)
        return int(any(error.max_abs != 0 for error in errors))
    findings = layerscope.compare(_load(options, options.run), _load(options, options.other))
    _print(findings, options.json)
    return int(any(finding.severity != "info" for finding in findings))


def _print(found: Sequence[Any], as_json: bool) -> None:
    print(json.dumps([dataclasses.asdict(one) for one in found], indent=2) if as_json else found)


def _report(options: argparse.Namespace) -> None:
    history, other = (run and _load(options, run) for run in (options.run, options.compare))
    labels = str(options.run), str(options.compare)
    print(
        layerscope.report(
            history, options.output, compare=other, labels=labels, thresholds=_thresholds(options)
        )
    )


def _export(options: argparse.Namespace) -> None:
    from .integrations.export import export

    form = options.format or options.output.suffix.lstrip(".").lower()
    if form not in _FORMATS:
        raise ValueError(
            f"cannot tell the format of {options.output}; pass --format with one of "
            f"{', '.join(_FORMATS)}"
        )
    export(
        _load(options, options.run, fit=False),
        options.output,
        form,
        functools.partial(tqdm, desc="writing", delay=1, leave=False),
    )
    print(options.output)


def _info(options: argparse.Namespace) -> None:
    from .storage.reader import facts

    for name, value in (facts(options.run) if options.run else layerscope.info()).items():
        print(
            f"{name}: {', '.join(map(str, value)) or 'none' if isinstance(value, list) else value}"
        )


def _bench(options: argparse.Namespace) -> None:
    from .bench import command

    command.run(options)


def _selftest(options: argparse.Namespace) -> int:
    from .selftest import command

    return command.run(options.json, options.compile_for)
