"""Times variants of one job against each other."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from ..data.summary import Array

Job = Callable[[], object]
Progress = Callable[[float], object]
"""Is told the share of the work that is done."""

_LEAST_ROUNDS = 5
_LEAST_TO_RESOLVE = 40  # rounds; fewer may agree by chance


class Figure(NamedTuple):
    """A median with its quartiles, or a mean with its confidence interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Array) -> Figure:
        return cls(*np.quantile(samples, [0.5, 0.25, 0.75]).tolist())

    def formatted(self, form: str) -> str:
        return "{} ({} to {})".format(*map(form.format, self))


def checked_device(device: str | torch.device) -> torch.device:
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise ValueError(f"a benchmark runs on cpu, cuda or cuda:N, got {str(device)!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(device)


def check_seconds(seconds: float) -> None:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a finite number from 0 up, got {seconds!r}")


class Race:
    """Runs each variant once a round, in an order that changes, so that drift hits all alike."""

    def __init__(
        self,
        variants: Mapping[str, Job],
        device: str | torch.device = "cpu",
        warm_up: int = 2,
        least_seconds: float = 0.002,
    ) -> None:
        self._variants = dict(variants)
        self._device = torch.device(device)
        self._shuffle = np.random.default_rng(0)
        self._samples: dict[str, list[float]] = {name: [] for name in variants}
        self._calls = {}
        for name, job in variants.items():
            once = min(self._time(job, 1) for _ in range(warm_up))
            self._calls[name] = max(1, round(least_seconds / once))

    def round(self) -> None:
        for name in self._shuffle.permutation(list(self._variants)).tolist():
            self._samples[name].append(self._time(self._variants[name], self._calls[name]))

    def run_for(self, seconds: float, progress: Progress = lambda done: None) -> int:
        """Returns the number of rounds, which is at least five."""
        began, rounds, done = time.perf_counter(), 0, 0.0
        while done < 1:
            self.round()
            rounds += 1
            done = min(rounds / _LEAST_ROUNDS, (time.perf_counter() - began) / max(seconds, 1e-9))
            progress(min(done, 1))
        return rounds

    def seconds(self, name: str) -> Array:
        """For one call, round by round: divide two of these to compare within each round."""
        return np.array(self._samples[name])

    def added(self, name: str, to: str, cycle: int = 1) -> Figure:
        """The share of time that `name` adds on average, with a 95% confidence interval.

        Its cost may repeat every `cycle` rounds, so each place in the cycle has a mean of its own.
        Those leave out a fifth at either end, which is where other programs' bursts fall.
        """
        logs = np.log(self.seconds(name) / self.seconds(to))
        ordered = np.sort(logs[: len(logs) // cycle * cycle].reshape(-1, cycle), axis=0)
        cut = len(ordered) // 5
        kept = ordered[cut : len(ordered) - cut]
        # Tukey and McLaughlin's standard error of a trimmed mean.
        variances = np.clip(ordered, kept[0], kept[-1]).var(axis=0, ddof=1) * len(ordered)
        ratios = np.exp(kept.mean(axis=0))
        margin = 1.96 * float(np.sqrt((ratios**2 * variances).sum())) / len(kept) / cycle
        mean = float(ratios.mean()) - 1
        return Figure(mean, mean - margin, mean + margin)

    def run_until(
        self,
        pairs: Mapping[str, str],
        resolution: float,
        cycle: int,
        seconds: float,
        progress: Progress = lambda done: None,
    ) -> int:
        """Until all that `added` says of these pairs is known to that, or the time is up."""
        began, rounds, done = time.perf_counter(), 0, 0.0
        while done < 1:
            for _ in range(cycle):
                self.round()
            rounds += cycle
            if rounds >= _LEAST_ROUNDS * cycle:
                figures = [self.added(name, base, cycle) for name, base in pairs.items()]
                widest = max((figure.high - figure.median for figure in figures), default=0)
                known = min((resolution / max(widest, 1e-12)) ** 2, rounds / _LEAST_TO_RESOLVE)
                done = max(known, (time.perf_counter() - began) / max(seconds, 1e-9))
                progress(min(done, 1))
        return rounds

    def ratio(self, name: str, to: str) -> Figure:
        return Figure.of(self.seconds(name) / self.seconds(to))

    def _time(self, job: Job, calls: int) -> float:
        if self._device.type == "cpu":
            began = time.perf_counter()
            for _ in range(calls):
                job()
            return (time.perf_counter() - began) / calls
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream(self._device)
        torch.cuda.synchronize(self._device)
        start.record(stream)
        for _ in range(calls):
            job()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls
