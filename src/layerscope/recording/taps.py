"""Taps: module hooks that send a module's inputs, outputs and gradients to their sites' writers.

A forward pass inside a backward pass is the recomputation of an activation checkpoint. Its values
were already counted in the first forward pass. But in reentrant mode, only the recomputed tensors
get gradients.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import Source
from ..data.history import mode_name
from ..data.kinds import MODULE_KINDS
from ..data.sites import Site
from ..hooks import compiled
from ..hooks.distributed import PARTIAL_REASON
from ..hooks.module_hooks import GuardedHook, Shortcut
from ..hooks.outputs import Shape, floating_tensors_in, on_gradient_in_any_shape
from ..hooks.padding import Mask
from ..kernels._native import Switch
from ..kernels.torch_private import (
    backward_pass_id,
    in_checkpoint,
    in_pipeline_shape_inference,
    in_pipeline_stage,
    is_jit_tracing,
    skip_dynamo_frames,
)
from .session import Session, note_traced
from .survey import Flow
from .writers import SiteWriter, writer_for


class Tap:
    """The base class of taps. A tap names the tensors at one point and finds their writers."""

    def __init__(self, session: Session, model: Any, site: Site | None) -> None:
        self._session, self._model, self._name = session, model, site.name if site else ""
        self._passes, self._padding, self._number = session.passes, session.padding, session.number
        self.switch = session.sheets.switch(site) if site else session.any_switch
        self._variant = session.sheets.variant_for(site)
        self._names: dict[str, str] = {}
        self._writers: dict[tuple[Any, ...], SiteWriter] = {}
        self._handles = compiled.HandleTensors(self._route)
        self._in_pipeline = False  # whether one of torch's pipeline schedules runs this module

    def _take(self, x: Tensor, path: str, kind: str) -> None:
        """Record a tensor of an eager forward pass."""
        if self._switch_of(path).awake and backward_pass_id() == -1 and not is_jit_tracing():
            writer = self._writer(path, kind, self._model.training)
            if not self._is_left_out(not torch.is_grad_enabled()):
                writer.record(
                    x, None, self._passes.context().mask if kind in MODULE_KINDS else None
                )

    def _is_left_out(self, gradients_are_off: bool) -> bool:
        """Return whether `only_with_grad` excludes this pass, or it is a pipeline's dry run."""
        if self._passes.leaves_out(gradients_are_off):
            return True
        return self._in_pipeline and in_pipeline_shape_inference()

    def _is_in_graph(self) -> bool:
        """Return whether the graph that Dynamo is tracing should include this tap.

        Dynamo guards on each attribute that is read, so this method reads as few as possible.
        """
        note_traced(self._number)
        if self._variant is not None and not self._variant.on:
            return False
        return not compiled.in_pause(self._number)

    def _has_traced_gradients(self) -> bool:
        has_gradients = compiled.pass_has_gradients(torch.is_grad_enabled())
        return has_gradients or not self._passes.only_with_grad

    def _emit(self, x: Tensor, path: str, kind: str) -> None:
        """Add a call that records `x` to the graph that Dynamo is tracing."""
        place = compiled.TensorTag(path, kind, self._model.training, self._has_traced_gradients())
        mask = self._traced_mask() if kind in MODULE_KINDS else compiled.NO_MASK
        compiled.emit(x, self._handles, place, mask)

    def _traced_mask(self) -> compiled.TracedMask:
        traced = self._padding.traced
        return compiled.NO_MASK if traced is None else (traced[0], traced[1])

    def _keep_code_for_checkpoints(self) -> None:
        """Stop switching between compiled variants if this call is in an activation checkpoint.

        A checkpoint must recompute with the same code that it first ran.
        """
        if self._variant is not None and in_checkpoint():
            self._session.sheets.native.keep_one_variant()

    def _route(self, place: compiled.TensorTag) -> compiled.Route:
        """Return the route for the tensors that a compiled graph emits at this place."""
        tap, switch, passes = weakref.ref(self), self._switch_of(place.path), self._passes
        is_gradient, takes_mask = place.kind == "gradient", place.kind in MODULE_KINDS
        report = functools.partial(
            self._session.report, Site(self._site_name(place.path), place.kind)
        )
        if place.placement == compiled.PARTIAL:
            return compiled.Route(lambda *_: report(PARTIAL_REASON), report)
        writer: SiteWriter | None = None
        self._keep_code_for_checkpoints()

        def take(x: Tensor, shape: Shape, mask: Mask | None) -> None:
            nonlocal writer
            # torch may warm a CUDA graph up in a step that is skipped, and kernels must load then.
            if not switch.awake and (writer or not x.is_cuda):
                return
            is_recomputed = not is_gradient and backward_pass_id() != -1
            context = passes.context(is_recomputed)
            if context.is_paused or is_recomputed or (owner := tap()) is None:
                return
            writer = writer or owner._writer(*place[:3], place.placement == compiled.SHARD)
            if is_gradient or not owner._is_left_out(not place.has_gradients):
                writer.record(x, shape, mask or (context.mask if takes_mask else None))

        return compiled.Route(take, report)

    def _writer(self, path: str, kind: str, training: bool, is_shard: bool = False) -> SiteWriter:
        key = path, kind, training, is_shard
        if key not in self._writers:
            self._in_pipeline |= in_pipeline_stage()
            site, interval = Site(self._site_name(path), kind), self._switch_of(path).interval
            source = Source(site, mode_name(training), interval, is_shard)
            self._writers[key] = writer_for(self._session, source)
        return self._writers[key]

    def _switch_of(self, path: str) -> Switch:
        return self.switch

    def _site_name(self, path: str) -> str:
        """Return the site name for a path. The first path ever seen gets the module's own name."""
        path = path or "[0]"
        name = self._name + path if self._names else self._name
        return self._names.setdefault(self._canonical(path), name)

    def _canonical(self, path: str) -> str:
        return path


class NamedTap(Tap):
    """The tap of `monitor.record`, where the path is the site's whole name."""

    def __init__(self, session: Session, model: Any) -> None:
        super().__init__(session, model, None)
        self._switches: dict[str, Switch] = {}

    def __call__(self, name: str, x: Tensor) -> None:
        if not torch.compiler.is_compiling():
            self._take(x, name, "activation")
        elif self._is_in_graph():
            self._emit(x, name, "activation")

    def _switch_of(self, path: str) -> Switch:
        if path not in self._switches:
            self._switches[path] = self._session.sheets.switch(Site(path, "activation"))
        return self._switches[path]

    def _site_name(self, path: str) -> str:
        return path


class InputTap(Tap):
    """The tap for a module's inputs. It runs first, since the module may change them in place."""

    def __init__(self, session: Session, model: Any, name: str) -> None:
        super().__init__(session, model, Site(name, "input"))

    def attach(self, module: nn.Module) -> list[Any]:
        self._parameters: list[inspect.Parameter] = []
        with contextlib.suppress(ValueError):  # a built-in forward has no signature
            self._parameters += inspect.signature(module.forward).parameters.values()
        hook = self._session.hook(Site(self._name, "input"), self._before, self._trace)
        return [hook.attach(module, self.switch, before=True)]

    def _before(self, module: Any, args: Any, kwargs: Any) -> None:
        if self.switch.awake:
            for path, x in floating_tensors_in(args) + floating_tensors_in(kwargs):
                self._take(x, path, "input")

    def _trace(self, module: Any, args: Any, kwargs: Any) -> None:
        if self._is_in_graph():
            for path, x in floating_tensors_in(args) + floating_tensors_in(kwargs):
                self._emit(x, path, "input")

    def _canonical(self, path: str) -> str:
        """Give an argument the same path, whether it comes by position or by keyword."""
        for index, parameter in enumerate(self._parameters):
            keyword = f"[{parameter.name!r}]"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and path.startswith(keyword):
                return f"[{index}]{path.removeprefix(keyword)}"
        return path


class OutputTap(Tap):
    """The tap for a module's outputs, their gradients, and their values in a recomputation."""

    def __init__(
        self, session: Session, model: Any, name: str, kinds: Collection[str], flow: Flow
    ) -> None:
        first_kind = "activation" if "activation" in kinds else "gradient"
        super().__init__(session, model, Site(name, first_kind))
        self._flow = flow
        self._activation = "activation" in kinds
        self._gradient = "gradient" in kinds
        self._recomputed = "recomputed" in kinds
        self._hook: Callable[[], GuardedHook | None] = lambda: None
        self._shortcut_key: object = None
        # By path and mode: the writers of a tensor's values and of its gradient.
        self._writer_pairs: dict[tuple[str, bool], tuple[SiteWriter | None, SiteWriter | None]] = {}

    def attach(self, module: nn.Module) -> list[Any]:
        self._site = Site(self._name, "gradient" if self._gradient else "activation")
        hook = self._session.hook(self._site, self.after, self._trace)
        self._hook = weakref.ref(hook)
        return [hook.attach(module, self.switch, before=False)]

    def after(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not self.switch.awake or is_jit_tracing():
            return
        if type(output) is Tensor and output.is_floating_point():  # the usual case
            self._observe("", output, args, kwargs)
            return self._install_shortcut()
        tensors = floating_tensors_in(output)
        if not tensors:
            self._flow.without_tensors.add(self._name)
        for path, x in tensors:
            self._observe(path, x, args if x is output else (args, output), kwargs)

    def _observe(self, path: str, x: Tensor, others: Any, kwargs: Any) -> None:
        """Record one output and hook its gradient. `others` and `kwargs` may share its memory."""
        key = path, self._model.training
        values, gradient = self._writer_pairs.get(key) or self._find_writers(*key)
        was_paused, mask = self._passes.context()
        if backward_pass_id() != -1:
            if was_paused:
                return
            if self._recomputed:
                self._writer(path, "recomputed", key[1]).record(x, None, mask)
        elif self._is_left_out(not torch.is_grad_enabled()):
            return
        else:
            if values:
                values.record(x, None, mask)
            if self._flow.is_learning:
                self._flow.note(self._site_name(path), x, (others[0] if path else others, kwargs))
        if not gradient:
            return
        if self._passes.is_paused():
            warm_up = functools.partial(gradient.warm_up, mask=mask)
            on_gradient_in_any_shape(x, (others, kwargs), warm_up)
        elif self._in_pipeline:
            on_gradient_in_any_shape(x, (others, kwargs), _only_once(gradient, mask))
        else:
            gradient.record_gradient_of(x, (others, kwargs), mask)

    def _install_shortcut(self) -> None:
        """Install the native fast path, for calls where `_observe` would only record and hook."""
        training, local = self._model.training, self._passes.local
        values, gradient = self._writer_pairs.get(("", training), (None, None))
        target = values.usual if values else None
        if self._shortcut_key == (target, training) or (values and not target) or self._in_pipeline:
            return
        self._shortcut_key = target, training
        conditions: list[tuple[Any, object]] = [
            ((backward_pass_id,), -1),
            ((is_jit_tracing,), False),
            ((self._model, "training"), training),
            ((local, "state", "allows_shortcut"), True),
            ((self._flow, "is_learning"), False),
        ]
        if self._passes.only_with_grad:
            conditions.append(((torch.is_grad_enabled,), True))
        if not target:  # a target would itself check whether the site is due
            conditions.append(((self.switch, "on"), True))
        shortcut = Shortcut(4, tuple(conditions), target, mask=(local, "state", "mask"))
        if values:
            shortcut = shortcut._replace(mask_key=values.mask_key)
        if gradient:
            then = functools.partial(self._hook_gradient, gradient)
            shortcut = shortcut._replace(gradient=gradient.gradient_hook, then=then)
        if hook := self._hook():
            hook.set_shortcut(shortcut)

    def _hook_gradient(
        self, writer: SiteWriter, module: Any, args: Any, kwargs: Any, x: Any
    ) -> None:
        """Register the gradient hook when the fast path cannot, as for a view."""
        try:
            writer.record_gradient_of(x, (args, kwargs), self._passes.local.state.mask)
        except Exception as error:
            self._session.report(self._site, error)

    def _find_writers(
        self, path: str, training: bool
    ) -> tuple[SiteWriter | None, SiteWriter | None]:
        self._writer_pairs[path, training] = (
            self._writer(path, "activation", training) if self._activation else None,
            self._writer(path, "gradient", training) if self._gradient else None,
        )
        return self._writer_pairs[path, training]

    def _trace(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not self._is_in_graph():
            return
        for path, x in floating_tensors_in(output):
            if self._activation:
                self._emit(x, path, "activation")
            if self._gradient and self._has_traced_gradients():
                others = (args, kwargs) if isinstance(output, Tensor) else (args, kwargs, output)
                training, mask = self._model.training, self._traced_mask()
                compiled.emit_gradient(x, others, self._handles, path, training, mask)


class ModelOutputTap(Tap):
    """The tap for the model's own output, unless a layer's site records that at every step.

    The first eager pass shows whether such a site exists. So the logits are never read twice.
    """

    def __init__(self, session: Session, model: Any, flow: Flow) -> None:
        super().__init__(session, model, Site("", "activation"))
        self._flow, self._is_needed = flow, False

    def attach(self, module: nn.Module) -> list[Any]:
        hook = self._session.hook(Site("", "activation"), self._after)
        self._hook = weakref.ref(hook)
        return [hook.attach(module, self.switch, before=False)]

    def _after(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        flow = self._flow
        if not (self._is_needed or flow.is_learning) and (hook := self._hook()):
            return hook.set_shortcut(Shortcut(4, (((flow, "is_learning"), False),)))
        x = next((x for _, x in floating_tensors_in(output) if x.ndim), None)  # skip a scalar loss
        if x is None or self._passes.is_paused() or self._is_left_out(not torch.is_grad_enabled()):
            return
        if flow.is_learning and flow.sources:
            layer, intervals = flow.producer_of(x), self._session.sheets.intervals
            self._is_needed = layer is None or intervals.of(Site(layer, "activation")) > 1
        if self._is_needed:
            self._take(x, "", "activation")


def _only_once(writer: SiteWriter, mask: Mask | None) -> Callable[[Tensor | None, Shape], None]:
    """Return a hook that records only the first gradient that it gets.

    Zero-bubble pipeline schedules run a layer's backward pass twice.
    """
    waiting = [writer]
    return lambda gradient, shape: waiting.pop().record(gradient, shape, mask) if waiting else None


skip_dynamo_frames(NamedTap.__call__, OutputTap._hook_gradient)  # native code calls the second
