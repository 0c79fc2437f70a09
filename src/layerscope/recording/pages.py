"""Device memory that never moves, since a CUDA graph replays its addresses."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

from ..kernels.gate import Unreadable
from ..kernels.streams import Streams
from ..kernels.torch_private import unobserved
from ..kernels.whole import call_all

Label = TypeVar("Label")


@dataclasses.dataclass
class _Page:
    rows: Tensor
    used: int = 0


class Pages(Generic[Label]):
    """Hands out rows, and keeps a label for each piece that it hands out.

    `new_page` makes so many zeroed rows, on the current stream.
    """

    def __init__(self, streams: Streams, new_page: Callable[[int], Tensor], page_rows: int) -> None:
        self.labels: list[Label] = []
        """In the order of the rows."""
        self._streams, self._new_page, self._page_rows = streams, new_page, page_rows
        self._pages: list[_Page] = []

    @property
    def nbytes(self) -> int:
        return sum(page.rows.untyped_storage().nbytes() for page in self._pages)

    def reserve(self, count: int) -> None:
        """Makes sure of room for so many rows."""
        if self._pages and self._pages[-1].used + count <= self._pages[-1].rows.shape[0]:
            return
        if self._streams.is_capturing():  # the zeroing would be replayed with the graph
            raise Unreadable("there is no room, and none can be made while a graph is captured")
        self._pages.append(_Page(self._new_page(max(count, self._page_rows))))

    def take(self, label: Label, count: int = 1) -> tuple[Tensor, int]:
        """A page, and the index in it of the first of so many rows."""
        self.reserve(count)
        page = self._pages[-1]
        start = page.used
        call_all([(self.labels.append, label), (setattr, page, "used", start + count)])
        return page.rows, start

    def used(self) -> list[Tensor]:
        """Views that together hold all rows handed out so far, in order."""
        with unobserved():
            return [page.rows[: page.used] for page in self._pages if page.used]

    def rest(self) -> Pages[Label]:
        """An allocator that starts empty, and goes on in what is left of the last page."""
        rest: Pages[Label] = Pages(self._streams, self._new_page, self._page_rows)
        with unobserved():
            rest._pages = [_Page(page.rows[page.used :]) for page in self._pages[-1:]]
        return rest
