"""How a tensor leaves a compiled graph: through one operator that changes nothing.

The operator is marked as having a side effect, or it would be removed. It names its hook by a
tensor, the handle, where an integer would make each of many identical blocks compile anew. Rows
never enter the graph, and all that varies from step to step is looked up when the operator runs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.streams import streams_of
from ..kernels.torch_private import (
    is_exporting,
    make_compiler_notice_hooks,
    mark_static_address,
    never_a_compiled_frame,
    run_when_traced,
    unobserved,
)
from ..notices import notify
from . import shards
from .containers import tensors_in
from .gradients import on_gradient_in_any_shape

Callback = Callable[[Tensor, str, str, bool, bool], None]
"""It takes the tensor, its path, its kind, whether the model trains, and whether it is a shard."""

_library = torch.library.Library("layerscope", "DEF")
_library.define(
    "record(Tensor x, Tensor handle, str path, str kind, bool training, bool sharded) -> ()",
    tags=(torch.Tag.flexible_layout,),
)
_record = torch.ops.layerscope.record.default
torch.fx.node.has_side_effect(_record)

# A handle is known by its address, since reading its value would wait for the device.
_callbacks: dict[int, tuple[weakref.WeakMethod[Callback], weakref.ref[Tensor]]] = {}

# A CUDA graph is replayed for any handle at the address that it was captured with. If a later
# monitor's handle got that address, the graph would go on writing to the earlier monitor's rows.
_captured: dict[int, Tensor | None] = {}


def _run(x: Tensor, handle: Tensor, *site: Any) -> None:
    address = handle.data_ptr()
    if address not in _callbacks:
        notify("a compiled graph has copied a hook's handle, so that hook records nothing")
        return
    callback, original = _callbacks[address]
    if streams_of(x.device).is_capturing():
        _captured[address] = original()
    if function := callback():
        function(x, *site)


never_a_compiled_frame(_run)
_library.impl("record", _run, "CompositeExplicitAutograd")
torch.library.register_fake("layerscope::record", lambda *args: None, lib=_library)
torch.library.register_vmap("layerscope::record", lambda *args: (None, None), lib=_library)


def prepare() -> None:
    """Before hooks are added."""
    make_compiler_notice_hooks()
    # Dynamo must not trace `register_hook`: it then loses the caller's pending changes to Python
    # objects, or in older releases makes an autograd.Function of it. The next stage of the compiler
    # runs this function as it is.
    torch.compiler.allow_in_graph(_hook_gradient)
    torch.fx.node.has_side_effect(_hook_gradient)
    if shards.is_running():
        _take_dtensors_apart()


@functools.cache
def _take_dtensors_apart() -> None:
    """As a rule of the operator, it sees the placements that a gradient really has."""
    from torch.distributed.tensor import DTensor

    def rule(cls: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> None:
        if (part := shards.own_part(args[0])) is not None:
            operator(part, *args[1:-1], True)

    torch.library.register_torch_dispatch("layerscope::record", DTensor, rule, lib=_library)


class Handles:
    """One hook's handles, by device. An input on another device would spoil a CUDA graph.

    The model may move after `watch`, so they are made when a graph is first traced on a device.
    """

    def __init__(self, callback: Callback) -> None:
        self.by_device: dict[str, Tensor] = {}
        self._callback = weakref.WeakMethod(callback)
        _all_handles.add(self)
        for device in _traced_devices:
            self.add(device)

    def add(self, device: str) -> None:
        if device not in self.by_device:
            with unobserved():
                handle = self.by_device[device] = torch.zeros(1, dtype=torch.uint8, device=device)
            mark_static_address(handle)
            _callbacks[handle.data_ptr()] = self._callback, weakref.ref(handle)
            weakref.finalize(handle, _callbacks.pop, handle.data_ptr(), None)


_all_handles: weakref.WeakSet[Handles] = weakref.WeakSet()
_traced_devices: set[str] = set()


@run_when_traced
def _provide_handles(device: str) -> str:
    """For all hooks at once, so that code traced for one block serves the identical ones."""
    if device not in _traced_devices:
        for handles in list(_all_handles):
            handles.add(device)
        _traced_devices.add(device)
    return device


def _handle_for(x: Tensor, handles: Handles) -> Tensor:
    device = _provide_handles(str(x.device))
    return handles.by_device[device]


def emit(x: Tensor, handles: Handles, path: str, kind: str, training: bool) -> None:
    if not is_exporting():
        _record(x.detach(), _handle_for(x, handles), path, kind, training, False)


def emit_gradient(output: Tensor, others: Any, handles: Handles, path: str, training: bool) -> None:
    if output.requires_grad and not output.is_leaf and not is_exporting():
        sharing = [x for _, x in tensors_in(others) if x.requires_grad]
        _hook_gradient(output, sharing, _handle_for(output, handles), path, training)


def _hook_gradient(
    output: Tensor, others: list[Tensor], handle: Tensor, path: str, training: bool
) -> None:
    def receive(gradient: Tensor | None) -> None:
        if gradient is not None:
            _record(gradient.detach(), handle, path, "gradient", training, False)

    # While a graph is traced its inputs are leaves, which they need not be when it runs.
    if not on_gradient_in_any_shape(output, others, receive) and output.requires_grad:
        output.register_hook(receive)
