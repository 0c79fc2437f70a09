"""Totals for each channel of an activation, as plain NumPy data."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .sites import Site
from .summary import Array, share

FIELDS = ("count", "nonzero", "last_active", "finite", "squares")


@dataclasses.dataclass(frozen=True, eq=False)
class Channels:
    """One value for each channel, over all recorded steps. A dead channel is never non-zero.

    >>> import torch, layerscope
    >>> with layerscope.watch(relu := torch.nn.ReLU(), channels=True) as monitor:
    ...     _ = relu(torch.tensor([[-1.0, 3.0], [-2.0, 0.0]]))
    >>> channels = monitor.history().channels["", "activation"]
    >>> channels.nonzero, channels.last_active, channels.rms.round(2)
    (array([0, 1]), array([-1,  0]), array([0.  , 2.12]))
    """

    count: Array
    nonzero: Array
    last_active: Array
    """The last step with a non-zero value, or -1."""
    finite: Array
    squares: Array
    """The sum of the finite values' squares."""
    _peer_group: int | None = None  # the lowest of the ranks that work on the same batch
    _is_split: bool = False  # whether those ranks may each hold channels of their own

    @property
    def rms(self) -> Array:
        return np.sqrt(share(self.squares, self.finite))

    def __len__(self) -> int:
        return len(self.count)

    def __add__(self, other: Channels) -> Channels:
        if len(self) != len(other):
            raise ValueError(f"cannot merge {len(self)} channels with {len(other)}")
        sums = {name: getattr(self, name) + getattr(other, name) for name in FIELDS}
        sums["last_active"] = np.maximum(self.last_active, other.last_active)
        return dataclasses.replace(self, **sums)


def merge_ranks(ranks: Iterable[Mapping[Site, Channels]]) -> dict[Site, Channels]:
    """In the order of ranks. A site whose width differs among them is left out."""
    groups: dict[tuple[Site, int], list[Channels]] = defaultdict(list)
    totals: dict[Site, list[Channels]] = defaultdict(list)

    def add(site: Site, channels: Channels) -> None:
        if totals[site] and len(totals[site][0]) == len(channels):
            totals[site][0] += channels
        else:
            totals[site].append(channels)

    for rank in ranks:
        for site, channels in rank.items():
            if channels._peer_group is None:
                add(site, channels)
            else:
                groups[site, channels._peer_group].append(channels)
    for (site, _), parts in groups.items():
        if all(map(functools.partial(_are_replicas, parts[0]), parts)):
            add(site, parts[0])
        elif parts[0]._is_split:
            joined: dict[str, Any] = {
                name: np.concatenate([getattr(part, name) for part in parts]) for name in FIELDS
            }
            add(site, Channels(**joined))
        else:
            for part in parts:
                add(site, part)
    return {site: found[0] for site, found in totals.items() if len(found) == 1}


def _are_replicas(a: Channels, b: Channels) -> bool:
    return np.array_equal(a.nonzero, b.nonzero) and np.allclose(a.squares, b.squares, 1e-12, 0)
