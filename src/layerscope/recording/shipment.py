"""The transfer of ended steps from the devices to the host."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch, RowBlock
from ..kernels.copies import Copy
from ..kernels.streams import StreamOrder, Streams, streams_of
from ..kernels.torch_private import unobserved
from .packing import PackedPasses
from .sheets import Buffer, RowBuffer

PACKED = object()
"""The key under which a step's `PackedPasses` travel among its scalars."""


class Ended(NamedTuple):
    """An ended step, in the form in which the native recorder queues it."""

    step: int
    scalars: Mapping[Any, Any]
    places: list[tuple[Buffer, int]]
    """Each buffer that holds rows of this step, with the step's index in that buffer."""


class _Block(NamedTuple):
    sheet: RowBuffer
    steps: list[int]
    copy: Copy
    """The rows on the host. The axes are steps, rows and words."""


@dataclasses.dataclass(eq=False)
class Shipment:
    """A group of steps being copied to the host. Any thread may read them once they arrive."""

    steps: list[int]
    blocks: list[_Block] = dataclasses.field(default_factory=list)
    _slots: list[tuple[Buffer, slice]] = dataclasses.field(default_factory=list)
    _numbers: list[tuple[int, Any, float]] = dataclasses.field(default_factory=list)
    _tensors: list[tuple[list[tuple[int, Any, Tensor]], Copy]] = dataclasses.field(
        default_factory=list
    )
    _packed: list[tuple[int, PackedPasses]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, ended: Sequence[Ended], order_of: Callable[[Streams], StreamOrder]) -> Shipment:
        """Start to copy the rows and tensor scalars of these ended steps to the host."""
        shipment = cls([step for step, _, _ in ended])
        used: dict[Buffer, dict[int, int]] = defaultdict(dict)
        on_devices: dict[torch.device, list[tuple[int, Any, Tensor]]] = defaultdict(list)
        for entry, (step, scalars, own_places) in enumerate(ended):
            for buffer, slot in own_places:
                used[buffer][slot] = step
            for name, value in scalars.items():
                if name is PACKED:
                    shipment._packed.append((step, value))
                elif isinstance(value, Tensor):
                    on_devices[value.device].append((entry, name, value))
                else:
                    shipment._numbers.append((entry, name, value))
        for buffer, steps in used.items():
            slots, streams = slice(min(steps), max(steps) + 1), buffer.sheet.streams
            with order_of(streams).in_turn(between_kernels=False), unobserved():
                copy = streams.to_host(buffer.words[slots])
            shipment.blocks.append(_Block(buffer.sheet, list(steps.values()), copy))
            shipment._slots.append((buffer, slots))
        for device, found in on_devices.items():
            with order_of(streams_of(device)).in_turn(between_kernels=False), unobserved():
                copy = streams_of(device).to_host(torch.stack([x for _, _, x in found]))
            shipment._tensors.append((found, copy))
        return shipment

    @classmethod
    def of_open_step(cls, step: int, sheets: Sequence[RowBuffer]) -> Shipment:
        """Start to copy a snapshot of the open step to the host."""
        copies = ((sheet, sheet.open_rows()) for sheet in sheets)
        return cls([step], [_Block(sheet, [step], copy) for sheet, copy in copies if copy])

    @property
    def copies(self) -> list[Copy]:
        packed = [copy for _, passes in self._packed for copy in passes.copies]
        return [*(block.copy for block in self.blocks), *(c for _, c in self._tensors), *packed]

    def batch(self) -> Batch:
        """Return a view of the steps, which must have arrived. It is valid until `recycle`."""
        numbers = self._numbers + [
            (entry, name, value)
            for given, copy in self._tensors
            for (entry, name, _), value in zip(given, copy.array.tolist(), strict=True)
        ]
        blocks = [RowBlock(sheet.legend, steps, copy.array) for sheet, steps, copy in self.blocks]
        packings = [entry for step, passes in self._packed for entry in passes.packings(step)]
        return Batch(self.steps, blocks, numbers, packings)

    def recycle(self) -> None:
        """Return the buffers to their sheets for reuse."""
        for buffer, slots in self._slots:
            buffer.sheet.recycle(buffer, slots)


def batch_on_host(ended: Ended) -> Batch:
    """Return a view of a step whose rows and scalars are all on the host, without copying."""
    step, scalars, places = ended
    blocks = [
        RowBlock(buffer.sheet.legend, [step], buffer.array[slot : slot + 1])
        for buffer, slot in places
    ]
    numbers = [(0, name, value) for name, value in scalars.items() if name is not PACKED]
    return Batch(
        [step], blocks, numbers, scalars[PACKED].packings(step) if PACKED in scalars else ()
    )
