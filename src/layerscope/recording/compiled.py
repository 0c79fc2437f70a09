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
    view_base,
)
from ..notices import warn
from . import distributed
from .gradients import covers, stands_for

Receiver = Callable[[Tensor, str, str, bool, bool], None]

# A view's hook is lost if the view is later changed in place, which tracing cannot foresee. So
# where other gradients may reach its base too, the base's is sent as well, as a stand-in.
OF_VIEW, OF_BASE = "gradient of a view", "gradient of its base"

_library = torch.library.Library("layerscope", "DEF")
_library.define(
    "record(Tensor x, Tensor handle, str path, str kind, bool training, bool sharded) -> ()",
    tags=(torch.Tag.flexible_layout,),
)
_record = torch.ops.layerscope.record.default
torch.fx.node.has_side_effect(_record)

# A handle is known by its address, since reading its value would wait for the device.
_receivers: dict[int, tuple[weakref.WeakMethod[Receiver], weakref.ref[Tensor]]] = {}

# A CUDA graph is replayed for any handle at the address that it was captured with. If a later
# monitor's handle got that address, the graph would go on writing to the earlier monitor's rows.
_captured: dict[int, Tensor | None] = {}


def _run(x: Tensor, handle: Tensor, *site: Any) -> None:
    address = handle.data_ptr()
    if address not in _receivers:
        warn("a compiled graph has copied a hook's handle, so that hook records nothing")
        return
    receiver, original = _receivers[address][0](), _receivers[address][1]()
    if streams_of(x.device).is_capturing():
        _captured[address] = original
    if receiver:
        receiver(x, *site)


never_a_compiled_frame(_run)
_library.impl("record", _run, "CompositeExplicitAutograd")
torch.library.register_fake("layerscope::record", lambda *args: None, lib=_library)
torch.library.register_vmap("layerscope::record", lambda *args: (None, None), lib=_library)


def prepare() -> None:
    """Before hooks are added."""
    make_compiler_notice_hooks()
    if torch.__version__ < "2.13":
        # There Dynamo turns a tensor hook into an autograd.Function, which fails beside in-place
        # operations. Left to the next stage of the compiler, it stays a hook.
        torch.compiler.allow_in_graph(_add_hook)
        torch.fx.node.has_side_effect(_add_hook)
    if distributed.is_running():
        _take_dtensors_apart()


@functools.cache
def _take_dtensors_apart() -> None:
    """As a rule of the operator, it sees the placements that a gradient really has."""
    from torch.distributed.tensor import DTensor

    def rule(cls: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> None:
        if (part := distributed.own_part(args[0])) is not None:
            operator(part, *args[1:-1], True)

    torch.library.register_torch_dispatch("layerscope::record", DTensor, rule, lib=_library)


class Handles:
    """One hook's handles, by device. An input on another device would spoil a CUDA graph.

    The model may move after `watch`, so they are made when a graph is first traced on a device.
    """

    def __init__(self, receiver: Receiver) -> None:
        self.by_device: dict[str, Tensor] = {}
        self._receiver = weakref.WeakMethod(receiver)
        _all_handles.add(self)
        for device in _traced_devices:
            self.add(device)

    def add(self, device: str) -> None:
        if device not in self.by_device:
            with unobserved():
                handle = self.by_device[device] = torch.zeros(1, dtype=torch.uint8, device=device)
            mark_static_address(handle)
            _receivers[handle.data_ptr()] = self._receiver, weakref.ref(handle)
            weakref.finalize(handle, _receivers.pop, handle.data_ptr(), None)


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
    if not output.requires_grad or output.is_leaf or is_exporting():
        return

    handle = _handle_for(output, handles)
    base = view_base(output) if type(output) is Tensor else None
    if base is None or base.is_leaf or not covers(output, base):
        _add_hook(output, handle, path, "gradient", training)
    elif stands_for(base, output, others):
        _add_hook(base, handle, path, "gradient", training)
    else:
        _add_hook(base, handle, path, OF_BASE, training)
        _add_hook(output, handle, path, OF_VIEW, training)


def _add_hook(output: Tensor, handle: Tensor, path: str, kind: str, training: bool) -> None:
    def on_gradient(gradient: Tensor | None) -> Tensor | None:
        if gradient is not None:
            _record(gradient.detach(), handle, path, kind, training, False)
        return gradient

    output.register_hook(on_gradient)
