"""Module hooks that never raise into the training, and that copies of a model do not inherit."""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from ..kernels import _native
from ..kernels._native import Switch
from ..kernels.torch_private import forward_hooks_of, skip_dynamo_frames

Function = Callable[..., Any]

Path = tuple[Any, ...]
"""An object followed by a chain of attribute names, or a single function to call."""


def ignore(*args: Any) -> None:
    return None


class NotCopied:
    """A callable whose copies do nothing, so that a copied model cannot add to our records."""

    def __deepcopy__(self, memo: Any) -> Callable[..., None]:
        return ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # A built-in that takes any arguments and does nothing: the file loads without layerscope.
        return getattr, ((), "__init__")


class Shortcut(NamedTuple):
    """A hook's fast path: what it does in native code, without Python, while conditions hold.

    csrc/python/hook.h reads these fields. The tensor is the hook's last argument. If it is not a
    plain float32, bfloat16 or float16 tensor on the expected device and stream, the hook's Python
    function runs instead.
    """

    arguments: int
    """The number of arguments that the hook gets. A tensor hook gets one."""
    conditions: tuple[tuple[Path, object], ...]
    """Pairs of a path and an expected object. The two are compared by identity."""
    rows: _native.Target | _native.CallRows | None = None
    """The rows to add the tensor to, or None to add it nowhere."""
    tag: int = 0
    """The tag that `CallRows` stores with the call."""
    mask: Path | None = None
    """The path to the current padding mask. It may evaluate to None."""
    mask_key: str = ""
    gradient: GuardedHook | None = None
    """A tensor hook to register on the tensor."""
    then: Function | None = None
    """The Python fallback that registers the tensor hook, given the module hook's arguments.

    It is used if the tensor is a view or already has hooks.
    """
    then_for_inputs: bool = False
    """If true, `then` is also used for a tensor that is one of the module's inputs."""


class GuardedHook(_native.Hook, NotCopied):
    """A module hook that passes its exceptions to `report` instead of raising them.

    `eager` gets the module, its positional arguments, its keyword arguments and, after the call,
    its output. In compiled code, `traced` gets them instead. Calling the hook tries its `Shortcut`
    first, so `__call__` runs only when the shortcut does not apply, or when Dynamo traces the hook.
    """

    __torch_unserializable__ = True  # a tensor is then saved without this hook, and with no warning

    def __init__(
        self,
        report: Callable[[Exception], None],
        eager: Function,
        traced: Function = ignore,
        arguments: int = 3,
    ) -> None:
        self._report, self._eager, self._traced = report, eager, traced
        self._arguments = arguments

    def __init_subclass__(cls) -> None:
        skip_dynamo_frames(cls.__call__)
        _native.try_shortcuts_first(cls)

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != self._arguments:  # see `remove_moved_hooks`
            return None
        if is_compiling():
            return self._traced(*arguments)
        try:
            return self._eager(*arguments)
        except Exception as error:
            return self._report(error)

    def attach(
        self, module: nn.Module, switch: Switch | None, before: bool, **options: bool
    ) -> Attached:
        """Register the hook on a module, as a pre-hook if `before` is true.

        A `switch` takes the hook out of the module during the steps in which it has nothing to do.
        """
        self._arguments = 3 if before else 4
        handle = add_hook(module, self, before, with_kwargs=True, **options)
        # Keep the hook alive while the switch has taken it out of the module's dict of hooks.
        vars(handle.hooks_dict_ref()).setdefault("owned", {})[handle.id] = self
        if switch:
            switch.add_hook(handle.id, handle.hooks_dict_ref, weakref.ref(self))
        return Attached(handle, switch)


GuardedHook.__init_subclass__()


class Attached(NamedTuple):
    """The handle of an attached `GuardedHook`. It keeps neither the hook nor its module alive."""

    handle: RemovableHandle
    switch: Switch | None

    def remove(self) -> None:
        if self.switch:
            self.switch.remove_hook(self.handle.id)
        getattr(self.handle.hooks_dict_ref(), "owned", {}).pop(self.handle.id, None)
        self.handle.remove()


class Handles(list[Any]):
    """Several handles that are removed together."""

    def remove(self) -> None:  # type: ignore[override]
        for handle in self:
            handle.remove()


def remove_all(handles: dict[object, Any]) -> None:
    for handle in list(handles.values()):
        handle.remove()
    handles.clear()


def remove_moved_hooks(modules: Iterable[nn.Module]) -> None:
    """Remove our hooks from modules that we did not attach them to.

    Quantization copies a layer's hooks to the layer that replaces it, and loses `with_kwargs`.
    """
    for hooks in (hooks for module in modules for hooks in forward_hooks_of(module) if hooks):
        for key, hook in list(hooks.items()):
            if isinstance(hook, GuardedHook) and key not in getattr(hooks, "owned", ()):
                del hooks[key]


def add_hook(
    module: nn.Module, hook: Function, before: bool = False, prepend: bool = False, **options: bool
) -> RemovableHandle:
    """Register a function as a forward hook or pre-hook that copies of the module do not get."""
    register = module.register_forward_pre_hook if before else module.register_forward_hook
    handle = hidden_from_copies(register(hook, **options))
    if prepend:
        # torch's `prepend` moves a key to the front, and Dynamo 2.11 then guards the wrong hooks.
        hooks: Any = handle.hooks_dict_ref()
        others = {key: other for key, other in hooks.items() if key != handle.id}
        try:
            hooks.clear()
            hooks[handle.id] = hook
        finally:
            hooks.update(others)
    return handle


def hidden_from_copies(handle: RemovableHandle) -> RemovableHandle:
    """Make `pickle` and `deepcopy` leave out this handle's hook, and return the handle.

    Both call `__reduce_ex__` on the module's dict of hooks, so that method is overridden on the
    dict. Replacing the dict would break the handles of the user's own hooks.
    """
    for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
        hooks = reference()
        vars(hooks).setdefault("__reduce_ex__", _ReduceWithout(hooks)).hidden.add(handle.id)
    return handle


@contextlib.contextmanager
def hooks_removed_from(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Remove our hooks from the modules temporarily, and restore them in their original order."""
    dicts = [one for m in modules for one in forward_hooks_of(m)]
    saved = [(hooks, dict(hooks)) for hooks in dicts if "__reduce_ex__" in vars(hooks)]
    try:
        for hooks, _ in saved:
            for key in vars(hooks)["__reduce_ex__"].hidden:
                hooks.pop(key, None)
        yield
    finally:
        for hooks, before in saved:
            hooks.clear()
            hooks.update(before)


class _ReduceWithout:
    """A `__reduce_ex__` for a dict of hooks, which leaves out the keys in `hidden`."""

    def __init__(self, hooks: Any) -> None:
        self.hidden: set[int] = set()
        self._hooks = weakref.ref(hooks)

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        hooks: Any = self._hooks()
        kept = [(key, hook) for key, hook in hooks.items() if key not in self.hidden]
        return OrderedDict, (), None, None, iter(kept)
