"""How the gradient of a module's output is obtained, without changing the output or the graph.

`Tensor.register_hook` is cheap and survives in-place operations, with one exception: a hook on a
view is lost when the view is later changed in place. The view's base still gets the gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..kernels.torch_private import VersionWatch, in_function_transform, view_base
from .structure import children_of

Receiver = Callable[[torch.Tensor | None], torch.Tensor | None]


def on_gradient(
    output: torch.Tensor, others: Any, receiver: Receiver, any_shape: bool = False
) -> tuple[RemovableHandle, ...]:
    """Has `receiver` called with the gradient of `output` as it is now, or with None.

    `others` holds the tensors that may share its memory: the module's inputs and other outputs.
    With `any_shape` the receiver gets the right elements, in no particular arrangement.
    """
    if output.grad_fn is None:  # on a leaf, hooks would pile up from step to step
        return ()
    base = view_base(output)
    if base is None or base.grad_fn is None or type(output) is not torch.Tensor or output.is_nested:
        return (output.register_hook(receiver),)
    if any_shape and stands_for(base, output, others):
        return (base.register_hook(receiver),)
    if base.dtype != output.dtype or base.is_nested or in_function_transform():
        return (output.register_hook(receiver),)
    route = _ViewRoute(output, base, receiver)
    return output.register_hook(route.from_view), base.register_hook(route.from_base)


def stands_for(base: torch.Tensor, output: torch.Tensor, others: Any) -> bool:
    """Whether `output` is all of `base`, and the only way for a gradient to reach it."""
    return covers(output, base) and not _reaches(others, base)


def covers(view: torch.Tensor, base: torch.Tensor) -> bool:
    return base.numel() == view.numel() and base.dtype == view.dtype


def _reaches(value: Any, base: torch.Tensor) -> bool:
    if isinstance(value, torch.Tensor):
        return value is base or view_base(value) is base
    # A plain tuple is the usual case, and needs none of the paths that `children_of` spells out.
    items = value if type(value) is tuple else [item for _, item in children_of(value)]
    return any(_reaches(item, base) for item in items)


class _ViewRoute:
    """Listens on a view and on its base, and passes on whichever gradient is the view's."""

    def __init__(self, view: torch.Tensor, base: torch.Tensor, receiver: Receiver) -> None:
        self._receiver = receiver
        self._version = VersionWatch(view)
        self._base_strides = base.stride()
        self._place = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    @unserializable_hook
    def from_view(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if self._version.changed() else self._receiver(gradient)

    @unserializable_hook
    def from_base(self, gradient: torch.Tensor | None) -> None:
        if gradient is None or not self._version.changed():
            return
        gradient = gradient.detach()
        if gradient.stride() != self._base_strides or gradient.storage_offset():
            gradient = gradient.new_empty_strided(gradient.shape, self._base_strides).copy_(
                gradient
            )
        self._receiver(gradient.as_strided(*self._place))
