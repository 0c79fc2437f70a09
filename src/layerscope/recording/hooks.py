"""The module hooks that hand inputs, activations and gradients to probes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..kernels.torch_private import backward_pass_id
from ..sites import Site
from .batch import Owner
from .gradients import on_gradient
from .probe import Probe
from .recorder import Recorder
from .structure import floating_tensors_in


def _ignore(*args: Any) -> None:
    return None


class NotCopied:
    """A hook that a copy of its model does not inherit, since it would write to the same place."""

    def __deepcopy__(self, memo: Any) -> Callable[..., None]:
        return _ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # A built-in that takes any arguments and does nothing: the file loads without layerscope.
        return getattr, ((), "__init__")


class Tap(NotCopied):
    """Names the tensors on one side of one module, and keeps their probes."""

    def __init__(self, recorder: Recorder, model: nn.Module, name: str) -> None:
        self._recorder = recorder
        self._model = model
        self._name = name
        self._names: dict[str, str] = {}
        self._probes: dict[tuple[str, str, bool], Probe] = {}

    def probe(self, path: str, kind: str, training: bool) -> Probe:
        key = path, kind, training
        if key not in self._probes:
            owner = Owner(Site(self._site_name(path), kind), "train" if training else "eval")
            self._probes[key] = Probe(self._recorder, owner)
        return self._probes[key]

    def _site_name(self, path: str) -> str:
        """The first path ever seen keeps the plain name: a later call may put another one first."""
        path = path or "[0]"
        return self._names.setdefault(self._meaning(path), self._name + path * bool(self._names))

    def _meaning(self, path: str) -> str:
        return path


class InputTap(Tap):
    """Runs before the module, which may change its input in place."""

    def attach(self, module: nn.Module) -> RemovableHandle:
        try:
            self._parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:  # a built-in forward has no signature
            self._parameters = []
        return module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._recorder.wanted() and backward_pass_id() == -1:
            for path, x in floating_tensors_in(args) + floating_tensors_in(kwargs):
                self.probe(path, "input", self._model.training).record(x)

    def _meaning(self, path: str) -> str:
        """An argument is one site, whether it comes by position or by keyword."""
        for index, parameter in enumerate(self._parameters):
            keyword = f"[{parameter.name!r}]"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and path.startswith(keyword):
                return f"[{index}]{path.removeprefix(keyword)}"
        return path


class OutputTap(Tap):
    def __init__(
        self, recorder: Recorder, model: nn.Module, name: str, kinds: Collection[str]
    ) -> None:
        super().__init__(recorder, model, name)
        self._activation = "activation" in kinds
        self._gradient = "gradient" in kinds

    def attach(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_hook(self, with_kwargs=True)

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if not self._recorder.wanted():
            return
        training = self._model.training
        # A forward inside a backward pass is a checkpoint's recomputation. Its activations were
        # counted the first time, but in the reentrant mode only this run gets gradients.
        activation = self._activation and backward_pass_id() == -1
        others = (args, kwargs) if isinstance(output, Tensor) else (args, kwargs, output)
        for path, x in floating_tensors_in(output):
            if activation:
                self.probe(path, "activation", training).record(x)
            if self._gradient:
                probe = self.probe(path, "gradient", training)
                on_gradient(x, others, probe.record_gradient, any_shape=True)
