"""Times variants of one job against each other."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from ..summary import Array

Job = Callable[[], object]


class Figure(NamedTuple):
    """A median, with the quartiles around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Array) -> Figure:
        return cls(*np.quantile(samples, [0.5, 0.25, 0.75]).tolist())


class Race:
    """Runs each variant once a round, in an order that changes, so that drift hits all alike."""

    def __init__(
        self,
        variants: Mapping[str, Job],
        device: str = "cpu",
        warm_up: int = 2,
        least_seconds: float = 0.002,
    ) -> None:
        self._variants = dict(variants)
        self._on_gpu = torch.device(device).type == "cuda"
        self._shuffle = np.random.default_rng(0)
        self._samples: dict[str, list[float]] = {name: [] for name in variants}
        self._calls = {}
        for name, job in variants.items():
            once = min(self._time(job, 1) for _ in range(warm_up))
            self._calls[name] = max(1, round(least_seconds / once))

    def round(self) -> None:
        for name in self._shuffle.permutation(list(self._variants)).tolist():
            self._samples[name].append(self._time(self._variants[name], self._calls[name]))

    def seconds(self, name: str) -> Array:
        """For one call, round by round: divide two of these to compare within each round."""
        return np.array(self._samples[name])

    def ratio(self, name: str, to: str) -> Figure:
        return Figure.of(self.seconds(name) / self.seconds(to))

    def _time(self, job: Job, calls: int) -> float:
        if not self._on_gpu:
            began = time.perf_counter()
            for _ in range(calls):
                job()
            return (time.perf_counter() - began) / calls
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls):
            job()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls
