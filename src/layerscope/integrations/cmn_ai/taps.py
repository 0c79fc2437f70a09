"""Fast hooks for the case where the hook function is just `compute_stats`.

They run natively, and Dynamo can trace them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...hooks import compiled
from ...hooks.module_hooks import GuardedHook, Shortcut, ignore
from ...hooks.outputs import GradientCollector
from ...kernels.torch_private import outside_compiled_code, skip_dynamo_frames
from ...recording.call_log import CallTap, raise_error
from .backward import needs_gradient, output_tensors
from .stats import Ledger, first_tensor

Conditions = Callable[[nn.Module], list[tuple[Any, object]]]
"""Returns the conditions under which the hook function would treat the next call like the last."""


class ActivationTap(CallTap):
    """A tap that calls `function(module, inputs, output)` until a native shortcut replaces it."""

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        ledger: Ledger,
        conditions: Conditions,
    ) -> None:
        self._function, self._ledger, self._conditions = function, ledger, conditions
        super().__init__(module)

    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        self._call(self.hook(), 4, module, args, output, output)

    def trace(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if (x := first_tensor(output)) is not None:
            compiled.emit(x, self.handles, compiled.TensorTag("", "activation", True, True))

    def take(self, module: Any, x: Tensor, path: str) -> None:
        self._function(module, (), x)

    def _call(
        self,
        hook: GuardedHook | None,
        arguments: int,
        module: Any,
        inputs: Any,
        output: Any,
        x: Any,
    ) -> None:
        """Call the function, and let the hook log the next tensors like `x` in the same way."""
        self._ledger.last = None
        self._function(module, inputs, output)
        if hook and type(x) is Tensor and (last := self._ledger.last):
            log, entry = last
            hook.set_shortcut(log.shortcut(arguments, self._conditions(module), entry))


class GradientTap(ActivationTap):
    """A tap like `ActivationTap`, for the gradient of the module's output."""

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        ledger: Ledger,
        conditions: Conditions,
    ) -> None:
        super().__init__(module, function, ledger, conditions)
        on_gradient = functools.partial(_on_gradient, weakref.ref(self))
        self._gradient_hook = GuardedHook(
            raise_error, on_gradient, outside_compiled_code(on_gradient), 1
        )
        if hook := self.hook():
            shortcut = Shortcut(4, (), gradient=self._gradient_hook, then=self.after)
            hook.set_shortcut(shortcut._replace(then_for_inputs=True))

    def remove(self) -> None:
        super().remove()
        self._function = ignore  # a backward pass may still be to come
        self._gradient_hook.set_shortcut(None)

    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        output = _view_if_input(output, args)
        others = args if isinstance(output, Tensor) else (args, output)
        collector = GradientCollector[int](self._deliver)
        for index, x in enumerate(output_tensors(output)):
            if x is not None:
                collector.add(index, x, others)
        return output

    def trace(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        output = _view_if_input(output, args)
        if wanted := [x for x in output_tensors(output) if needs_gradient(x)]:
            others = args if isinstance(output, Tensor) else (args, output)
            compiled.emit_gradient(wanted[0], others, self.handles, "", True)  # type: ignore[arg-type]
        return output

    def take(self, module: Any, x: Tensor | None, path: str = "") -> None:
        self._call(self._gradient_hook, 1, module, (), (x,), x)

    def _deliver(self, arrived: dict[int, Tensor | None], last: int | None) -> None:
        self.take(self.module(), first_tensor([arrived[index] for index in sorted(arrived)]))


def _view_if_input(output: Any, args: Any) -> Any:
    """Return the output, or a view of it if the module returned one of its inputs.

    The view's gradient excludes what other consumers of the input contribute.
    """
    is_input = needs_gradient(output) and any([output is x for x in args])
    return output.view_as(output) if is_input else output


def _on_gradient(tap: Callable[[], Any], gradient: Tensor | None) -> None:
    if owner := tap():
        owner.take(owner.module(), gradient)


skip_dynamo_frames(GradientTap.after)  # native code calls it
