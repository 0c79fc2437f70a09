"""Records on their way from a device to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from ..data.summary import Array
from ..kernels.streams import Copy
from ..kernels.torch_private import unobserved

Content = TypeVar("Content")


class Shipment(Generic[Content]):
    """`read` gets the arrays once they have arrived, and says what they hold."""

    def __init__(self, copies: Sequence[Copy], read: Callable[[list[Array]], Content]) -> None:
        self._copies, self._read = copies, read

    def has_arrived(self) -> bool:
        return all(copy.has_arrived() for copy in self._copies)

    def awaited(self) -> Shipment[Content]:
        for copy in self._copies:
            copy.wait()
        return self

    def unpack(self) -> Content:
        """It must have arrived. This does not use the device, so any thread may do it."""
        with unobserved():
            arrays = [copy.tensor.numpy() for copy in self._copies]
        return self._read(arrays)
