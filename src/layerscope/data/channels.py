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
    peer_group: int | None = None
    """The lowest of the ranks that work on the same batch, if several do."""
    is_split: bool = False
    """Whether those ranks may each hold channels of their own."""

    def __post_init__(self) -> None:
        shapes = {name: getattr(self, name).shape for name in FIELDS}
        if set(shapes.values()) != {(len(self.count),)}:
            raise ValueError(f"each field needs one value for each channel, got shapes {shapes}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 had private names.
        vars(self).update({name.lstrip("_"): value for name, value in state.items()})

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


Totals = Mapping[Site, Channels]


def add_totals(parts: Iterable[Totals]) -> dict[Site, Channels]:
    """Of one rank's devices or stretches of steps. Where a width has changed, the later holds."""
    found: dict[Site, Channels] = {}
    for part in parts:
        for site, channels in part.items():
            is_same = site in found and len(found[site]) == len(channels)
            found[site] = found[site] + channels if is_same else channels
    return found


def not_active_from(totals: Totals, step: int) -> dict[Site, Channels]:
    """For totals that cannot be taken back: repeated steps must not vouch for a channel's life."""
    return {
        site: dataclasses.replace(one, last_active=np.minimum(one.last_active, step - 1))
        for site, one in totals.items()
    }


def merge_ranks(ranks: Iterable[Totals]) -> dict[Site, Channels]:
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
            if channels.peer_group is None:
                add(site, channels)
            else:
                groups[site, channels.peer_group].append(channels)
    for (site, _), parts in groups.items():
        if all(map(functools.partial(_are_replicas, parts[0]), parts)):
            add(site, parts[0])
        elif parts[0].is_split:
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
