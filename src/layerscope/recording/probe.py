"""A probe takes the tensors of one site, in one mode, to their row."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ..kernels.dispatch import RowWriter
from ..kernels.gate import readable_parts
from ..kernels.streams import streams_of
from ..kernels.torch_private import never_a_compiled_frame, unobserved
from ..notices import first_line
from .batch import Owner
from .distributed import is_dtensor, own_part
from .pool import Pool
from .recorder import Recorder


class Probe:
    __slots__ = ("_add_quickly", "_channels", "_loss_scale", "_recorder", "_writers", "owner")

    def __init__(self, recorder: Recorder, owner: Owner) -> None:
        self.owner = owner
        self._recorder = recorder
        self._loss_scale = recorder.loss_scale if owner.site.kind == "gradient" else None
        self._channels = recorder.channels if owner.site.kind == "activation" else None
        self._writers: dict[tuple[torch.device, object], tuple[RowWriter, Pool]] = {}
        self._add_quickly: Callable[[Tensor, int], bool] | None = None

    @unserializable_hook
    def record(self, x: Tensor | None) -> None:
        """Also a tensor hook. It never raises: what cannot be read is skipped, with one warning."""
        recorder, add = self._recorder, self._add_quickly
        # The usual tensor goes straight to the kernel. An offset could hide a freed storage.
        if (
            add
            and recorder.on
            and type(x) is Tensor
            and not (x.is_neg() or x.storage_offset())
            and add(x, 0)
        ):
            return
        if x is not None and recorder.wanted():
            self.record_slowly(x, self._loss_scale.current() if self._loss_scale else None)

    def record_slowly(self, x: Tensor, loss_scale: Tensor | None) -> None:
        try:
            if self._recorder.on or streams_of(x.device).can_capture:
                self._record_any(x, loss_scale)
        except Exception as error:
            self._recorder.skip(self.owner.site, first_line(error))

    @property
    def is_new(self) -> bool:
        return not self._writers

    def _record_any(self, x: Tensor, loss_scale: Tensor | None) -> None:
        whole = x
        if is_dtensor(x):
            self._recorder.catalog.meshes[self.owner.site] = x.device_mesh  # type: ignore[attr-defined]
            if (shard := own_part(x)) is None:
                return
            x = shard
        parts = readable_parts(x)
        for part in parts:
            device = part.device
            key = device, streams_of(device).handle()
            writer, pool = self._writers.get(key) or self._new_writer(key)
            if pool.streams.is_capturing():
                pool.keep_forever()
            if loss_scale is not None and loss_scale.device != device:
                with unobserved():
                    loss_scale = loss_scale.to(device, non_blocking=device.type != "cpu")
            writer.add(part, loss_scale)
            if not (self._loss_scale or self._channels):
                self._add_quickly = writer.quick_adder
        if self._channels and len(parts) == 1 and not x.is_nested:
            self._channels.add(self.owner, parts[0], whole, pool)

    def _new_writer(self, key: tuple[torch.device, object]) -> tuple[RowWriter, Pool]:
        writer = self._recorder.new_writer(self.owner, key[0])
        self._writers[key] = writer, self._recorder.pool(key[0])
        return self._writers[key]


never_a_compiled_frame(Probe.record)
