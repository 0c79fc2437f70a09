"""A probe takes the tensors of one site, in one mode, to their row."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, get_num_threads
from torch.utils.hooks import unserializable_hook

from ..kernels import cuda
from ..kernels.dispatch import RowWriter, stream_key
from ..kernels.gate import DTYPE_CODES, readable_parts
from ..kernels.torch_private import never_a_compiled_frame
from ..notices import first_line
from .batch import Owner
from .distributed import is_dtensor, own_part
from .recorder import Recorder


class Probe:
    __slots__ = ("_add_cpu", "_channels", "_loss_scale", "_recorder", "_writers", "owner")

    def __init__(self, recorder: Recorder, owner: Owner) -> None:
        self.owner = owner
        self._recorder = recorder
        self._loss_scale = recorder.loss_scale if owner.site.kind == "gradient" else None
        self._channels = recorder.channels if owner.site.kind == "activation" else None
        self._writers: dict[tuple[torch.device, object], RowWriter] = {}
        self._add_cpu: Callable[..., None] | None = None

    def record(self, x: Tensor) -> None:
        """Never raises: what cannot be read is skipped, with one warning for the site."""
        # The usual tensor goes straight to the kernel. For any other of this type and device, one
        # of these calls raises or the kernel rejects the null pointer, and the gate decides.
        add = self._add_cpu
        if add is not None and type(x) is Tensor and x.is_cpu and not x.is_neg():
            try:
                return add(
                    x.data_ptr(), DTYPE_CODES[x.dtype], x.shape, x.stride(), get_num_threads()
                )
            except (RuntimeError, ValueError, KeyError, TypeError):
                pass
        try:
            self._record_any(x)
        except Exception as error:
            self._recorder.skip(self.owner.site, first_line(error))

    @unserializable_hook
    def record_gradient(self, gradient: Tensor | None) -> None:
        recorder = self._recorder
        if gradient is not None and (recorder.on or recorder.wanted()):
            self.record(gradient)

    def _record_any(self, x: Tensor) -> None:
        whole = x
        if is_dtensor(x):
            self._recorder.catalog.meshes[self.owner.site] = x.device_mesh  # type: ignore[attr-defined]
            if (shard := own_part(x)) is None:
                return
            x = shard
        parts = readable_parts(x)
        for part in parts:
            device = part.device
            writer = self._writer(device)
            if self._loss_scale:
                self._loss_scale.prepare(self._recorder.pool(device))
            if device.type == "cuda" and cuda.is_capturing():
                self._recorder.pool(device).keep_forever()
            writer.add(part)
        if self._channels and len(parts) == 1 and not x.is_nested:
            self._channels.add(self.owner, parts[0], whole, self._recorder.pool(device))

    def _writer(self, device: torch.device) -> RowWriter:
        key = device, stream_key(device)
        writer = self._writers.get(key)
        if writer is None:
            writer = self._writers[key] = self._recorder.new_writer(self.owner, device)
            if writer.add_cpu and not (self._loss_scale or self._channels):
                self._add_cpu = writer.add_cpu
        return writer


never_a_compiled_frame(Probe.record_gradient)
