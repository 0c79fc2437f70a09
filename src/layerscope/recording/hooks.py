"""The module hooks that hand inputs, activations and gradients to probes."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from ..kernels.torch_private import (
    backward_pass_id,
    hook_unless_view,
    in_backward_of_several_outputs,
    never_a_compiled_frame,
)
from ..notices import first_line
from ..sites import Site
from . import compiled
from .batch import Owner
from .gradients import on_gradient
from .probe import Probe
from .recorder import Recorder
from .structure import floating_tensors_in


def ignore(*args: Any) -> None:
    return None


class NotCopied:
    """A hook that a copy of its model does not inherit, since it would write to the same place."""

    def __deepcopy__(self, memo: Any) -> Callable[..., None]:
        return ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # A built-in that takes any arguments and does nothing: the file loads without layerscope.
        return getattr, ((), "__init__")


class Tap(NotCopied):
    """Names the tensors that pass one place, and keeps their probes.

    A forward inside a backward pass is a checkpoint's recomputation. Its values were counted the
    first time, but in the reentrant mode only this run gets gradients.
    """

    def __init__(self, recorder: Recorder, name: str) -> None:
        self._recorder = recorder
        self._model = recorder.catalog.model
        self._name = name
        self._names: dict[str, str] = {}
        self._probes: dict[tuple[str, str, bool], Probe] = {}
        self._views_ahead: Counter[str] = Counter()  # whose stand-ins are still to come
        self._handle = compiled.Handles(self._from_graph)

    def _take(self, x: Tensor, path: str, kind: str) -> None:
        """A tensor of the forward pass."""
        if is_compiling():
            compiled.emit(x, self._handle, path, kind, self._model.training)
        elif self._recorder.wanted() and backward_pass_id() == -1:
            self._probe(path, kind, self._model.training).record(x)

    def _from_graph(self, x: Tensor, path: str, kind: str, training: bool, sharded: bool) -> None:
        if kind == compiled.OF_BASE and self._views_ahead[path]:
            self._views_ahead[path] -= 1
            return
        if kind in (compiled.OF_VIEW, compiled.OF_BASE):
            self._views_ahead[path] += kind == compiled.OF_VIEW
            kind = "gradient"
        if self._recorder.closed or (kind != "gradient" and backward_pass_id() != -1):
            return
        probe = self._probe(path, kind, training)
        # A graph's one warm-up may fall in a skipped step, and must still load its kernels.
        if self._recorder.wanted() or (probe.is_new and not x.is_cpu):
            if kind == "gradient" and in_backward_of_several_outputs():
                self._recorder.catalog.compiled_gradients.add(probe.owner.site)
            if sharded:
                self._recorder.catalog.meshes[probe.owner.site] = None
            if self._recorder.wanted():
                probe.record(x)
            else:
                probe.record_slowly(x, None)

    def _probe(self, path: str, kind: str, training: bool) -> Probe:
        probe = self._probes.get((path, kind, training))
        if probe is None:
            owner = Owner(Site(self._site_name(path), kind), "train" if training else "eval")
            probe = self._probes[path, kind, training] = Probe(self._recorder, owner)
        return probe

    def _site_name(self, path: str) -> str:
        """The first path ever seen keeps the plain name: a later call may put another one first."""
        path = path or "[0]"
        return self._names.setdefault(self._meaning(path), self._name + path * bool(self._names))

    def _meaning(self, path: str) -> str:
        return path


class NamedTap(Tap):
    """For `monitor.record`, where the path is the whole name."""

    def __call__(self, name: str, x: Tensor) -> None:
        self._take(x, name, "activation")

    def _site_name(self, path: str) -> str:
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
        if is_compiling() or self._recorder.awake:
            for path, x in floating_tensors_in(args) + floating_tensors_in(kwargs):
                self._take(x, path, "input")

    def _meaning(self, path: str) -> str:
        """An argument is one site, whether it comes by position or by keyword."""
        for index, parameter in enumerate(self._parameters):
            keyword = f"[{parameter.name!r}]"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and path.startswith(keyword):
                return f"[{index}]{path.removeprefix(keyword)}"
        return path


class OutputTap(Tap):
    def attach(self, module: nn.Module, kinds: Collection[str]) -> RemovableHandle:
        self._activation = "activation" in kinds
        self._gradient = "gradient" in kinds
        self._usual: dict[bool, tuple[Any, Any]] = {}
        """By mode, what takes a lone tensor's values and what takes its gradient, if anything."""
        return module.register_forward_hook(self, with_kwargs=True)

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if is_compiling():
            return self._trace(output, (args, kwargs))
        recorder = self._recorder
        if not (recorder.on or (recorder.awake and recorder.wanted())):
            return
        if type(output) is not Tensor or not output.is_floating_point():
            for path, x in floating_tensors_in(output):
                self._observe(path, x, (args, kwargs, None if x is output else output))
            return
        # From here on is the usual case, which spends nothing on a call that it can do without.
        training = self._model.training
        if training not in self._usual:
            self._usual[training] = self._takers("", training)
        take_values, take_gradient = self._usual[training]
        if take_values and backward_pass_id() == -1:
            take_values(output)
        if take_gradient:
            try:
                if not hook_unless_view(output, take_gradient):
                    on_gradient(output, (*args, *kwargs.values()), take_gradient, True)
            except Exception as error:
                self._skip_gradient("", error)

    def _observe(self, path: str, x: Tensor, others: Any) -> None:
        take_values, take_gradient = self._takers(path, self._model.training)
        if take_values and backward_pass_id() == -1:
            take_values(x)
        if take_gradient:
            try:
                on_gradient(x, others, take_gradient, True)
            except Exception as error:
                self._skip_gradient(path, error)

    def _takers(self, path: str, training: bool) -> tuple[Any, Any]:
        return (
            self._activation and self._probe(path, "activation", training).record,
            self._gradient and self._probe(path, "gradient", training).record,
        )

    def _skip_gradient(self, path: str, error: Exception) -> None:
        self._recorder.skip(Site(self._site_name(path), "gradient"), first_line(error))

    def _trace(self, output: Any, inputs: Any) -> None:
        for path, x in floating_tensors_in(output):
            if self._activation:
                self._take(x, path, "activation")
            if self._gradient:
                others = inputs if isinstance(output, Tensor) else (inputs, output)
                compiled.emit_gradient(x, others, self._handle, path, self._model.training)


never_a_compiled_frame(InputTap.__call__, OutputTap.__call__, NamedTap.__call__)
