"""The rows of a few ended steps: filled on the device, sent to the host, read as histories."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..history import History
from ..kernels import rows
from ..kernels.binning import Binning
from ..kernels.streams import streams_of
from ..kernels.torch_private import unobserved
from ..sites import Site


class Owner(NamedTuple):
    """Whose statistics a row holds."""

    site: Site
    mode: str


# Not a real site: its row holds a non-zero value in each step that a GradScaler skipped.
SKIPPED = Owner(Site("", "skipped"), "train")


class Batch:
    def __init__(
        self,
        buffer: torch.Tensor,
        owners: tuple[Owner, ...],
        binning: Binning,
        recycle: Callable[[torch.Tensor], None],
    ) -> None:
        self.owners = owners
        self.buffer = buffer  # steps, rows, words
        self._binning = binning
        self._recycle = recycle
        self._steps: list[int] = []

    @property
    def is_full(self) -> bool:
        return len(self._steps) == len(self.buffer)

    def add_step(self, step: int) -> int:
        """Where in the buffer the rows of `step` go."""
        self._steps.append(step)
        return len(self._steps) - 1

    def send(self) -> Batch:
        """Starts the copy to the host, on the current stream."""
        with unobserved():
            self._copy = streams_of(self.buffer.device).to_host(self.buffer[: len(self._steps)])
        return self

    def has_arrived(self, wait: bool = False) -> bool:
        if wait:
            self._copy.wait()
        return self._copy.has_arrived()

    def histories(self) -> list[History]:
        """What arrived, less empty rows and steps. A site with several rows is in several parts."""
        with unobserved():
            words = self._copy.tensor.numpy()
        filled = rows.holds_values(words)
        seen: Counter[Owner] = Counter()
        groups: dict[tuple[str, int], list[int]] = defaultdict(list)
        moments = rows.moment_dtype(self.buffer.device)
        skipped = np.zeros(len(words), bool)
        for column in np.flatnonzero(filled.any(axis=0)).tolist():
            owner = self.owners[column]
            if owner == SKIPPED:
                skipped |= rows.read_rows(words[:, column], self._binning, moments).max > 0
                continue
            groups[owner.mode, seen[owner]].append(column)
            seen[owner] += 1

        parts = []
        for (mode, _), columns in groups.items():
            entries = np.flatnonzero(filled[:, columns].any(axis=1))
            table = rows.read_rows(words[entries[:, None], columns], self._binning, moments)
            sites = tuple(self.owners[column].site for column in columns)
            steps = np.array(self._steps, np.int64)[entries]
            parts.append(History(sites, table, steps, steps, skipped[entries], mode))
        self._recycle(self.buffer)
        return parts
