"""One device's channel totals: those of the open step, and those of the steps that have ended."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.channels import Channels
from ..data.sites import Site
from ..data.summary import Array
from ..kernels import rows
from ..kernels.streams import Streams
from ..kernels.torch_private import unobserved
from ..kernels.whole import Call
from .pages import Pages
from .shipment import Shipment

TotalsByMode = dict[str, dict[Site, Channels]]


@dataclasses.dataclass
class TotalsLabel:
    site: Site
    mode: str
    width: int
    peer_group: int | None
    is_split: bool
    is_dropped: bool = False
    """The site's width has changed, so what was counted were no channels."""


class _Halves(NamedTuple):
    open_step: Tensor
    ended: Tensor


class ChannelTotals:
    """The open step is kept apart, so that a checkpoint or a rollback can leave it out."""

    def __init__(self, streams: Streams, expected: int) -> None:
        def new_page(channels: int) -> Tensor:
            halves = streams.zeros((2, channels, rows.CHANNEL_WORDS), torch.int64)
            with unobserved():
                return halves.transpose(0, 1)

        self.pages: Pages[TotalsLabel] = Pages(streams, new_page, expected)
        self.pages.reserve(1)
        self._streams = streams
        self._real = rows.moment_dtype(streams.device)

    def take(self, label: TotalsLabel) -> Tensor:
        """Where the kernel adds this site's channels in the open step."""
        page, start = self.pages.take(label, label.width)
        with unobserved():
            return page[start : start + label.width, 0]

    def ending_step(self) -> list[Call]:
        calls: list[Call] = []
        with unobserved():
            for half in self._halves():
                calls += rows.folding_totals(half.ended, half.open_step, self._real)
        return calls

    def clearing(self) -> list[Call]:
        return [(page.zero_,) for page in self.pages.used()]

    def ship(self, open_step: bool) -> Shipment[TotalsByMode]:
        """A snapshot of one or the other half, on the current stream."""
        labels = list(self.pages.labels)
        halves = (half.open_step if open_step else half.ended for half in self._halves())
        copies = [self._streams.to_host(half, snapshot=True) for half in halves]
        return Shipment(copies, self._reader(labels))

    def _halves(self) -> list[_Halves]:
        with unobserved():
            return [_Halves(*page.unbind(1)) for page in self.pages.used()]

    def _reader(self, labels: list[TotalsLabel]) -> Callable[[list[Array]], TotalsByMode]:
        def read(pages: list[Array]) -> TotalsByMode:
            found: TotalsByMode = defaultdict(dict)
            words, start = np.concatenate(pages) if pages else np.zeros(0), 0
            for label in labels:
                own, start = words[start : start + label.width], start + label.width
                totals = rows.read_totals(own, self._real)
                in_mode = found[label.mode]  # even if it stays empty, which replaces earlier totals
                if totals.count.any() and not label.is_dropped:
                    in_mode[label.site] = dataclasses.replace(
                        totals, peer_group=label.peer_group, is_split=label.is_split
                    )
            return found

        return read
