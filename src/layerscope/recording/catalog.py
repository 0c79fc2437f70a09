"""What is known about the sites besides their numbers."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from torch import nn

from ..history import History
from ..sites import PARAMETER_KINDS, Site
from ..summary import erase, note_rank
from . import distributed
from .batch import Owner


class Catalog:
    def __init__(self, model: nn.Module, watched: list[Site], module_types: dict[str, str]) -> None:
        self.model = model
        self.watched = tuple(watched)
        self.module_types = module_types
        self.fired: dict[Owner, None] = {}  # in order
        self.meshes: dict[Site, Any] = {}
        """Of the sites that were seen as DTensors. None stands for one inside a compiled graph."""
        self.compiled_gradients: set[Site] = set()
        """Those from graphs with several outputs."""
        self._alive: set[Site] = set()
        self.rank: int | None = None
        self.peers: frozenset[int] = frozenset()

    def learn_ranks(self) -> None:
        """Called from the training thread once the model runs, and so has been parallelized."""
        if distributed.is_running():
            self.rank = distributed.rank()
            self.peers = distributed.tensor_parallel_peers(self.model)

    def describe(self, history: History) -> History:
        groups = {site: self._replica_group(site) for site in history if self.rank is not None}
        known = {site: group for site, group in groups.items() if group is not None}
        return dataclasses.replace(
            history, _watched=self.watched, module_types=self.module_types, _replica_groups=known
        )

    def _replica_group(self, site: Site) -> int | None:
        """Among which ranks a site may be repeated, where its placements do not tell."""
        if site in self.meshes:
            mesh = self.meshes[site]
            if mesh is None or self.peers <= distributed.ranks_of(mesh):
                return None
        elif site.kind in PARAMETER_KINDS:
            return 0  # among all of them
        return min(self.peers, default=None)

    def vet(self, part: History) -> History:
        """Notes the rank, and drops the gradients that torch.compile made up."""
        if self.rank is not None:
            note_rank(part._table, self.rank)
        doubtful = np.array([s in self.compiled_gradients and s not in self._alive for s in part])
        if not doubtful.any():
            return part
        # An unused output of a graph, and all that only feeds it, gets zeros where eager mode gives
        # no gradient. Zeros are believed once the site has had any other gradient, or if an
        # activation that is all zeros explains them.
        count = part._table.count
        nonzero = part._table.zeros < count
        is_activation = np.array([site.kind == "activation" for site in part])
        explained = ((count > 0) & ~nonzero & is_activation).any(axis=1, keepdims=True)
        erase(part._table, doubtful & ~np.logical_or.accumulate(nonzero) & ~explained)
        self._alive.update(part._sites[column] for column in np.flatnonzero(nonzero.any(axis=0)))
        return part._pruned()
