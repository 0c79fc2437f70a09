"""`layerscope bench`, once its arguments are parsed."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from .kernel import kernel_cost
from .models import WORKLOADS, Workload
from .results import Results, machine
from .timing import Progress, check_seconds, checked_device
from .training import step_cost


def run(options: argparse.Namespace) -> None:
    device = checked_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    check_seconds(options.seconds)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler would log each start and stop
    built_in = ["kernel", *WORKLOADS]
    names = options.workloads or built_in
    for name in names:
        if name not in built_in and not Path(name.rpartition(":")[0]).is_file():
            raise ValueError(
                f"{name!r} is not one of {', '.join(built_in)}, nor an existing FILE.py:FUNCTION"
            )
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.touch()  # fails now, and not after the measuring

    here = machine(device)
    kernel = here["gpu"] or f"{here['processor']}, {here['cpu']} on {here['cpu_threads']} threads"
    print(f"{kernel}; torch {here['torch']}; medians, with quartiles")
    found = []
    for name in names:
        with _progress_bar(name) as progress:
            results = _measure(name, device, options, progress)
        print(f"\n{results}", flush=True)
        found.append(results.to_dict())
        if options.json:
            options.json.write_text(json.dumps(found, indent=2) + "\n")


def _measure(
    name: str, device: torch.device, options: argparse.Namespace, progress: Progress
) -> Results:
    if name == "kernel":
        return kernel_cost(device, seconds=options.seconds, progress=progress)
    model, step = WORKLOADS[name](str(device)) if name in WORKLOADS else _own_workload(name)
    flags = {
        key: getattr(options, key) for key in ("every", "channels", "compiled", "peers", "seconds")
    }
    return step_cost(model, step, options.modules, title=name, progress=progress, **flags)


def _own_workload(name: str) -> Workload:
    file, _, function = name.rpartition(":")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as `python FILE.py` does
    make = runpy.run_path(file).get(function)
    if not callable(make):
        raise ValueError(f"{file} has no function {function!r}")
    match make():
        case (nn.Module() as model, step) if callable(step):
            return Workload(model, step)
    raise ValueError(f"{name} must return a model and a function that trains it for one step")


@contextlib.contextmanager
def _progress_bar(name: str) -> Iterator[Progress]:
    with tqdm(
        desc=name, total=1.0, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}"
    ) as bar:
        yield lambda done: bar.update(done - bar.n)
