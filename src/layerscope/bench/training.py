"""`step_cost`: what watching adds to a training step, beside what other tools add."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..data.history import whole_number
from ..hooks.selection import Selector, select
from ..notices import first_line
from . import footprint, variants
from .checking import Reference, Weights
from .models import Step, Workload
from .peers import PEERS, Peer
from .results import Results, machine
from .timing import Figure, Job, Progress, Race, check_seconds, checked_device
from .variants import Task, Variant

_COLUMNS = {
    "variant": ("variant", "{}"),
    "milliseconds": ("ms a step", "{:.1f}"),
    "added": ("added time", "{:+.1%}"),
    "peak_mib": ("peak MiB", "{:.1f}"),
    "syncs": ("syncs", "{:g}"),
    "right": ("right", "{}"),
    "records": ("records", "{}"),
}
_ALL = "moments, extremes, counts, two histograms"
_BARE, _BARE_COMPILED = "unwatched", "compiled, unwatched"


def step_cost(
    model: nn.Module,
    step: Step,
    modules: Selector = None,
    *,
    every: int = 1,
    channels: bool = False,
    compiled: bool = False,
    peers: bool = False,
    seconds: float = 10,
    title: str = "training step",
    progress: Progress = lambda done: None,
) -> Results:
    """Times `step(model)` unwatched and watched, in turns, on the model's device.

    `step` is given copies of the model that share its parameters, and must run the one it is
    given. The weights are put back afterwards; an optimizer's state and a loader move on.

    Args:
        modules, every: As for `watch`, and for every variant.
        channels: Adds a variant with `watch(channels=True)`.
        compiled: Adds the model under `torch.compile`, and clears the compiler's caches.
        peers: Adds plain torch, and the other tools that are installed.
        seconds: How long to measure, after the warm-up. There are five rounds or more, each of
            `every` steps for each variant.

    >>> results = step_cost(nn.Linear(4, 4), lambda m: m(torch.eye(4)).std().backward(), seconds=0)
    >>> [(row["variant"], row["right"]) for row in results.rows]
    [('unwatched', None), ('layerscope', 'yes')]
    """
    select(model, modules)
    _check_step(step)
    check_seconds(seconds)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy parameters; run it once before measuring")
    device = checked_device(next((p.device for p in model.parameters()), "cpu"))
    task = Task(Workload(model, step), modules, whole_number("every", every))
    entrants = _entrants(channels, compiled, peers)
    if compiled or peers:
        torch.compiler.reset()  # or earlier models would count towards the limit on recompiles

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings(
            "ignore",
            ".*[Ff]ull backward hook|.*torch.jit.script|.*degrees of freedom|.*Profiler clears",
        )
        weights = Weights(model)
        stack.callback(weights.restore, gradients=True)
        rows, jobs = _prepare(entrants, task, Reference(task, weights), device, stack)
        # Beside slow peers there are few rounds, so the quick variants take several steps in each.
        race = Race(jobs, device, warm_up=1, least_seconds=max(seconds / 120 * peers, 0.002))
        rounds = race.run_for(seconds, progress)

    for name in jobs:
        base = _BARE_COMPILED if name.startswith("compiled") else _BARE
        time = Figure.of(race.seconds(name) / every)
        added = None if name == base else Figure.of(race.seconds(name) / race.seconds(base) - 1)
        rows[name] |= {
            "rounds": rounds,
            "seconds": time,
            "milliseconds": 1e3 * time.median,
            "added": added,
        }
    return Results(title, list(rows.values()), machine(device), _COLUMNS)


def _check_step(step: Callable[..., object]) -> None:
    try:
        inspect.signature(step).bind(None)
    except TypeError:
        raise TypeError("step must be a function of one argument: the model to train") from None


def _entrants(channels: bool, compiled: bool, peers: bool) -> dict[str, Peer]:
    def ours(records: str, **options: Any) -> Peer:
        return Peer(functools.partial(variants.watched, **options), records)

    found = {_BARE: Peer(variants.bare, ""), "layerscope": ours(_ALL)}
    if channels:
        found["layerscope, channels"] = ours(f"{_ALL}, channels", channels=True)
    if peers:
        found["layerscope, activations"] = ours(f"activations only: {_ALL}", kinds=["activation"])
        found |= PEERS
    if compiled:
        found[_BARE_COMPILED] = Peer(functools.partial(variants.bare, compiled=True), "")
        found["compiled, layerscope"] = ours(_ALL, compiled=True)
    return found


def _prepare(
    entrants: dict[str, Peer],
    task: Task,
    reference: Reference,
    device: torch.device,
    stack: contextlib.ExitStack,
) -> tuple[dict[str, dict[str, Any]], dict[str, Job]]:
    """Builds, checks and warms up each variant. A job is one recorded step and those it skips."""
    rows: dict[str, dict[str, Any]] = {}
    jobs: dict[str, Job] = {}
    for name, (make, records, package) in entrants.items():
        row = rows.setdefault(name, {"variant": name, "records": records, "right": None})
        if importlib.util.find_spec(package) is None:
            row["records"] = f"missing: {package} is not installed"
            continue
        try:
            variant = make(task)
            stack.callback(variant.close)
            row["right"] = reference.verdict(variant) if records else None
            job = functools.partial(_repeat, variant, task.every)
            job()
            row["syncs"] = footprint.syncs(job, device) / task.every
            row["peak_mib"] = (footprint.peak_bytes(job, device) + variant.held_bytes()) / 2**20
            jobs[name] = job
        except Exception as error:
            if name not in PEERS:
                raise
            row["records"] = f"failed: {first_line(error)}"
        if name == "layerscope" and row["right"] == "no: recorded nothing":
            raise ValueError("the step ran no watched module; it must call the model it is given")
    return rows, jobs


def _repeat(variant: Variant, steps: int) -> None:
    for _ in range(steps):
        variant.step()
