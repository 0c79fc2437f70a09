"""Which dimension holds each site's channels, and the device memory for their totals."""

from __future__ import annotations

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..channels import Channels
from ..kernels import dispatch, rows
from ..kernels.torch_private import unobserved
from ..notices import warn
from ..sites import Site, matching
from .batch import Owner
from .catalog import Catalog
from .distributed import is_dtensor
from .pool import Pool

ChannelChoice = bool | int | Mapping[str, int]

MAX_CHANNELS = 1 << 16
_CHANNELS_LAST = (
    nn.Linear,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.Embedding,
    nn.RNNBase,
    nn.MultiheadAttention,
)
_ONE_DIMENSIONAL = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d)


class _Entry(NamedTuple):
    totals: Tensor
    page: int
    start: int
    is_split: bool


class _Arena:
    """Totals are cut from pages, since nothing can be allocated while a CUDA graph is captured."""

    def __init__(self, pool: Pool, page_channels: int) -> None:
        self.pool = pool
        self.pages: list[Tensor] = []
        self.entries: dict[Owner, _Entry] = {}
        self._page_channels = page_channels
        self._add_page(0)

    def allocate(self, owner: Owner, count: int, is_split: bool) -> _Entry | None:
        if self.used + count > len(self.pages[-1]):
            if self.pool.streams.is_capturing():
                warn(f"no room for the channels of {owner.site.name!r} while a graph is captured")
                return None
            self._add_page(count)
        with unobserved():
            totals = self.pages[-1][self.used : self.used + count]
        self.entries[owner] = _Entry(totals, len(self.pages) - 1, self.used, is_split)
        self.used += count
        return self.entries[owner]

    def _add_page(self, least: int) -> None:
        with self.pool.between_kernels():
            shape = max(least, self._page_channels), rows.CHANNEL_WORDS
            self.pages.append(self.pool.streams.zeros(shape, torch.int64))
        self.pool.companions.append(self.pages[-1])
        self.used = 0


class ChannelBook:
    def __init__(
        self, catalog: Catalog, modules: Mapping[str, nn.Module], choice: ChannelChoice
    ) -> None:
        given = choice if isinstance(choice, Mapping) else {} if choice is True else {"*": choice}
        if not all(isinstance(name, str) and type(dim) is int for name, dim in given.items()):
            raise ValueError(
                f"channels must be True, a dimension or a dict of those by name, got {choice!r}"
            )
        if not any(site.kind == "activation" for site in catalog.watched):
            raise ValueError("channels are kept for activations; add 'activation' to kinds")
        self._catalog, self._modules, self._given = catalog, modules, given
        self._conv_widths = {
            m.weight.shape[isinstance(m, nn.ConvTranspose1d)]
            for m in catalog.model.modules()
            if isinstance(m, _ONE_DIMENSIONAL) and _has_shape(m.weight)
        }
        self._dims: dict[tuple[str, int], int] = {}
        self._arenas: dict[torch.device, _Arena] = {}
        self._dropped: set[Owner] = set()
        self._lock = threading.Lock()

    def reserve(self, pool: Pool) -> None:
        """For both modes, guessing that a module is as wide as its own or the last weights."""
        width = total = 0
        for module in self._modules.values():
            width = max(
                (max(p.shape, default=0) for p in module.parameters() if _has_shape(p)),
                default=width,
            )
            total += min(width, MAX_CHANNELS)
        self._arenas.setdefault(pool.device, _Arena(pool, 2 * total + 4096))

    def add(self, owner: Owner, x: Tensor, whole: Any, pool: Pool) -> None:
        """`x` is readable, and is `whole` or this rank's part of it."""
        if not x.ndim or owner in self._dropped:
            return
        dim, arena = self._dimension(owner.site.name, x), self._arenas[pool.device]
        entry = arena.entries.get(owner)
        if entry is None and x.shape[dim] <= MAX_CHANNELS:
            with self._lock:
                entry = arena.allocate(
                    owner, x.shape[dim], self._is_split(whole, dim, x.shape[dim])
                )
        if entry is None or len(entry.totals) != x.shape[dim]:  # then these are not channels
            self._dropped.add(owner)
        else:
            dispatch.add_channels(x, dim, entry.totals, pool.enabled)

    def read(self, settled: bool = True) -> dict[str, dict[Site, Channels]]:
        """By mode. It waits for the device. A timer may not order the training's streams, one of
        which may be capturing, and so copies on the default one without their being `settled`.
        """
        found: dict[str, dict[Site, Channels]] = defaultdict(dict)
        for device, arena in list(self._arenas.items()):
            with self._lock:
                entries, pages, used = dict(arena.entries), list(arena.pages), arena.used
            with arena.pool.between_kernels() if settled else unobserved():
                pages[-1] = pages[-1][:used]
                copies = [arena.pool.streams.to_host(page) for page in pages]
            pages = [copy.wait() for copy in copies]
            for owner, entry in entries.items():
                if owner not in self._dropped:
                    words = pages[entry.page].numpy()[entry.start : entry.start + len(entry.totals)]
                    totals = rows.read_totals(words, rows.moment_dtype(device))
                    totals = dataclasses.replace(
                        totals,
                        _peer_group=min(self._catalog.peers, default=None),
                        _is_split=entry.is_split,
                    )
                    earlier = found[owner.mode].get(owner.site)
                    found[owner.mode][owner.site] = earlier + totals if earlier else totals
        return found

    def _dimension(self, name: str, x: Tensor) -> int:
        if (name, x.ndim) not in self._dims:
            chosen = [dim for pattern, dim in self._given.items() if matching([name], pattern)]
            module = self._modules.get(name)
            convolutional = x.ndim >= 4 or (x.ndim == 3 and x.shape[1] in self._conv_widths)
            is_second = convolutional and not isinstance(module, _CHANNELS_LAST)
            dim = chosen[0] if chosen and -x.ndim <= chosen[0] < x.ndim else 1 if is_second else -1
            self._dims[name, x.ndim] = dim % x.ndim
        return self._dims[name, x.ndim]

    def _is_split(self, whole: Any, dim: int, width: int) -> bool:
        """A plain tensor is taken to be if it is as wide as this rank's part of a split layer."""
        if is_dtensor(whole):
            return whole.shape[dim] != width
        weights = (
            filter(is_dtensor, self._catalog.model.parameters()) if self._catalog.peers else ()
        )
        return any(_local_outputs(weight) == width for weight in weights)


def _local_outputs(weight: Any) -> int | None:
    """Tensor parallelism has the mesh's last dimension."""
    if weight.ndim != 2 or not weight.placements[-1].is_shard(0):
        return None
    pieces = torch.empty(weight.shape[0], device="meta").chunk(weight.device_mesh.size(-1))
    rank = weight.device_mesh.get_coordinate()[-1]
    return len(pieces[rank]) if rank < len(pieces) else 0


def _has_shape(parameter: Tensor | None) -> bool:
    return parameter is not None and not nn.parameter.is_lazy(parameter)
