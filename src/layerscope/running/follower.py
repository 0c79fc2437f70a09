"""The wrappers of torch's functions, which report passes and steps to each training.

steps.py defines which passes make up a step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..frameworks import registry
from ..frameworks.base import BACKWARD, IN_USE, STEPPING, BackwardPasses, Framework, Step
from ..hooks import graphs
from ..hooks.distributed import is_dtensor
from ..hooks.optimizers import innermost_optimizer, observe, parameters_by_id
from ..kernels.torch_private import (
    backward_pass_id,
    missing_memory,
    optimizer_steps_running,
    skip_dynamo_frames,
    unobserved,
)
from ..notices import send_warnings_to_stderr
from ..recording.alerts import TrainingFault
from .discovery import Discovery
from .finding_models import leaves_of
from .job import Job
from .member import TrainingProcess
from .split_losses import chunk_graph_of
from .steps import Pass, copy_loss
from .training import RECENT_PASSES, Loop, Training, has_gradients, this_thread

Call = Callable[[], Any]
"""Calls torch's own function with the script's arguments."""


class Follower:
    """The observer of a process's training loop.

    Each public method wraps a torch function, as listed in agent.py.
    """

    def __init__(self, job: Job) -> None:
        self._process = TrainingProcess(job)
        self._discovery = Discovery(self._process)
        self._is_disabled = False  # set when the script turns out to call `watch` itself
        send_warnings_to_stderr(True)
        # The first subscriber runs last, after the monitors have recorded this step's updates.
        observe(after=self._after_step, in_compiled_steps=True)
        registry.install()
        IN_USE.subscribe(self._on_framework)
        BACKWARD.subscribe(self._during_passes)
        STEPPING.subscribe(self._during_step)

    def make_optimizer(self, call: Call, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        call()
        self._guarded(self._discovery.on_optimizer, optimizer)

    def make_scaler(self, call: Call, /, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        call()
        self._guarded(self._discovery.on_scaler, scaler)

    def scale(self, call: Call, /, scaler: Any, outputs: Any) -> Any:
        scaled = call()
        self._guarded(self._on_scale, scaler, outputs)
        return scaled

    def scaled_step(
        self, call: Call, /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Count a GradScaler's step, even if it skips the optimizer and so its hooks."""
        if not scaler.is_enabled() or this_thread.loop.deferred_steps is not None:
            return call()
        with self._deferring_steps() as stepped:
            stepped.append(innermost_optimizer(optimizer))
            return call()

    def backward(self, call: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if (loss := self._guarded(self._outermost_loss, tensors)) is None:
            return call()
        self._guarded(self._before_backward)
        with self._deferring_steps():
            call()
            self._guarded(self._after_pass, loss, None)

    def grad(self, call: Call, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Count `autograd.grad` as a backward pass of the models whose parameters it is given.

        A call with `create_graph=True` does not count. The monitors of all other models are paused
        during the call.
        """
        if (loss := self._guarded(self._outermost_loss, outputs)) is None:
            return call()
        inputs = [inputs] if isinstance(inputs, Tensor) else inputs
        if isinstance(inputs, Iterator):  # reading would exhaust it, so pass on a tuple
            call = _with_inputs(call, inputs := tuple(inputs))
        requested_ids = (
            set() if kwargs.get("create_graph", args[2:3] == (True,)) else set(map(id, inputs))
        )
        trainings = self._discovery.open
        trained = [t for t in trainings if not t.parameters.isdisjoint(requested_ids)]
        with self._deferring_steps(), contextlib.ExitStack() as pauses:
            for training in trainings:
                if training in trained:
                    self._now_or_on_replay(training.steps.end_if_stepped)
                elif monitor := training.monitor:
                    pauses.enter_context(monitor.paused())  # pauses this thread only
            result = call()
            pauses.close()
            if trained:
                self._guarded(self._after_pass, loss, trained)
        return result

    def zero_grad(self, call: Call, /, owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = call()
        self._guarded(self._on_zero_grad, owner)
        return result

    def clip(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        norm = call()
        self._guarded(self._after_clipping)
        return norm

    def _on_framework(self, framework: Framework) -> None:
        self._guarded(self._discovery.on_framework, framework)

    @contextlib.contextmanager
    def _during_passes(self, passes: BackwardPasses) -> Iterator[None]:
        """Count the passes that a framework reports, instead of the autograd calls inside them."""
        if this_thread.loop.deferred_steps is not None:  # an outer framework reports them
            yield
            return
        self._guarded(self._before_backward)
        with self._deferring_steps():
            yield
            self._guarded(self._after_framework_passes, passes)

    def _after_framework_passes(self, passes: BackwardPasses) -> None:
        if passes.trained:
            own = set(map(id, passes.trained.attempt(passes.trained.parameters) or ()))
            reached = [t for t in self._discovery.own if not t.parameters.isdisjoint(own)]
        else:
            reached = self._reached_by(passes.root)
        this_thread.loop.unscaled_loss = None
        for training in reached:
            training.loop, training.is_functional = this_thread.loop, False
            training.has_had_gradients = any(map(has_gradients, training.optimizers))
        for loss in passes.losses:
            self._now_or_on_replay(self._count_pass, Pass(loss, False, False), reached)

    @contextlib.contextmanager
    def _during_step(self, step: Step) -> Iterator[None]:
        """End one step after a framework's step, however often it stepped torch's optimizers."""
        loop = this_thread.loop
        outer, loop.deferred_steps = loop.deferred_steps, []
        try:
            yield
        finally:
            loop.deferred_steps = outer
        if outer is None:
            self._now_or_on_replay(self._after_framework_step, step.framework)

    def _after_framework_step(self, framework: Framework) -> None:
        for training in self._discovery.open:
            if (frameworks := training.frameworks) and framework in frameworks:
                this_thread.loop.passes_since_step = 0
                self._may_end_step(training, training.steps.step_by_framework)

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run layerscope's code, reporting any error. Only `--stop` raises into the script."""
        try:
            return None if self._is_disabled else action(*args)
        except TrainingFault as fault:
            self._process.note_stop(fault.finding)
            # The alert has just printed the finding.
            fault.args = ("layerscope run --stop ended the training, because of the alert above",)
            raise
        except torch.AcceleratorError:
            return None  # the script gets this error too, and the monitor reports what is lost
        except Exception as error:
            return self._process.explain("could not follow the training", error)

    def _now_or_on_replay(self, action: Callable[..., None], *args: Any) -> None:
        """Run an action now, or at each replay if a CUDA graph is being captured."""
        graphs.now_or_at_each_replay(functools.partial(self._guarded, action, *args))

    def _on_scale(self, scaler: Any, loss: Any) -> None:
        this_thread.loop.unscaled_loss = loss.detach() if isinstance(loss, Tensor) else None
        for training in self._reached_by(loss):
            training.follow_scaler(scaler)

    def _outermost_loss(self, tensors: Any) -> Tensor | None:
        """Return the loss, or None for an inner pass of a checkpoint, a compiler or torch.func."""
        loss = next(iter(tensors), None) if isinstance(tensors, list | tuple) else tensors
        is_inner = backward_pass_id() != -1 or this_thread.loop.deferred_steps is not None
        if is_inner or not isinstance(loss, Tensor):
            return None
        return loss if is_dtensor(loss) or not missing_memory(loss) else None

    def _before_backward(self) -> None:
        for training in () if graphs.current_capture() else self._discovery.own:
            self._discovery.take_over(training)
            training.catch_up()

    def _after_pass(self, loss: Tensor, trained: list[Training] | None) -> None:
        """Describe a finished backward pass, and count it for the trainings that it reached.

        `trained` lists those trainings for `autograd.grad`, and is None for `backward`.
        """
        loop = this_thread.loop
        unscaled_loss, loop.unscaled_loss = loop.unscaled_loss, None
        has_optimizer = any(t.optimizers for t in self._discovery.own)
        if loop.passes_since_step >= RECENT_PASSES or not has_optimizer:
            self._discovery.on_pass_without_optimizer(loss)
        reached = trained or self._reached_by(loss)
        has_other_use = bool(trained) or (
            any(t.steps.has_cleared for t in reached)
            and not all(isinstance(leaf, nn.Parameter) for leaf in leaves_of(loss))
        )
        for training in reached:
            training.loop, training.is_functional = loop, bool(trained)
            training.has_had_gradients = any(map(has_gradients, training.optimizers))
        if unscaled_loss is None:
            frameworks = reached[0].frameworks if reached and loss.numel() == 1 else None
            with unobserved():
                unscaled_loss = frameworks.unscaled(loss.detach()) if frameworks else loss.detach()
        backward_pass = Pass(unscaled_loss, optimizer_steps_running() > 0, has_other_use)
        if any(training.may_split_losses for training in reached):
            chunk_graphs = filter(None, (training.steps.last_chunk_graph for training in reached))
            backward_pass.ends_split = any(
                chunk_graph.is_continued_by(loss) for chunk_graph in chunk_graphs
            )
            backward_pass.chunk_graph = None if backward_pass.ends_split else chunk_graph_of(loss)
        self._now_or_on_replay(self._count_pass, backward_pass, reached)

    def _count_pass(self, template: Pass, reached: list[Training]) -> None:
        this_thread.loop.passes_since_step += 1
        backward_pass = dataclasses.replace(template)
        if backward_pass.loss is not None:  # the next replay of a graph would overwrite it
            backward_pass.loss = copy_loss(backward_pass.loss)
        for training in reached:
            if training.is_manual:
                self._may_end_step(training, training.on_backward, backward_pass)
            else:
                training.on_backward(backward_pass)

    def _reached_by(self, loss: Any) -> list[Training]:
        """Return the trainings whose parameters will get this loss's gradient.

        A reentrant checkpoint can hide every weight from the graph. In that case, return all the
        trainings of this thread.
        """
        unreached = trainings = self._discovery.open
        own = [training for training in trainings if training.loop is this_thread.loop]
        is_ambiguous = len(trainings) > 1 or own != trainings
        for leaf in leaves_of(loss) if is_ambiguous and isinstance(loss, Tensor) else ():
            if not (
                unreached := [
                    training for training in unreached if id(leaf) not in training.parameters
                ]
            ):
                break
        return [training for training in trainings if training not in unreached] or own

    def _loop_of(self, owner: Any) -> Loop:
        """Return this thread's loop, or on an autograd thread the loop of the optimizer `owner`."""
        if backward_pass_id() != -1 and this_thread.loop.deferred_steps is None:
            loops = [t.loop for t in self._discovery.open if owner in t.optimizers]
            return loops[0] if loops else this_thread.loop
        return this_thread.loop

    def _on_zero_grad(self, owner: Any) -> None:
        loop = self._loop_of(owner)
        own = [training for training in self._discovery.open if training.loop is loop]
        waiting = [
            training for training in own if training.steps.passes or training.steps.uncleared
        ]
        is_inside = waiting and (loop.deferred_steps is not None or optimizer_steps_running())
        for training in waiting:
            if is_inside or (owner in training.optimizers and not training.steps.passes):
                training.steps.uncleared = 0
            elif not training.parameters.isdisjoint(cleared := _cleared_by(owner)):
                self._now_or_on_replay(training.notice_clearing, cleared)

    @contextlib.contextmanager
    def _deferring_steps(self) -> Iterator[list[Optimizer]]:
        """Defer the optimizer steps inside the block, and count them when the block ends."""
        loop = this_thread.loop
        stepped = loop.deferred_steps = []
        try:
            yield stepped
        finally:
            loop.deferred_steps = None
        if stepped:
            self._now_or_on_replay(self._on_steps, list(map(weakref.ref, dict.fromkeys(stepped))))

    def _after_step(self, optimizer: Optimizer, depth: int) -> None:
        if depth > 1:  # called from inside another optimizer's step
            return
        if (held := self._loop_of(optimizer).deferred_steps) is None:
            self._now_or_on_replay(self._on_steps, [weakref.ref(optimizer)])
        else:
            held.append(optimizer)

    def _on_steps(self, references: list[Callable[[], Optimizer | None]]) -> None:
        optimizers = [opt for reference in references if (opt := reference()) is not None]
        for training in self._discovery.open:
            if own := [opt for opt in optimizers if opt in training.optimizers]:
                this_thread.loop.passes_since_step = 0
                self._may_end_step(training, training.on_steps, own)
        for optimizer in optimizers:
            self._discovery.on_step(optimizer)

    def _after_clipping(self) -> None:
        for training in self._discovery.own:
            if training.is_manual:
                self._may_end_step(training, training.on_clipping)

    def _may_end_step(self, training: Training, action: Callable[..., None], *args: Any) -> None:
        """Run an action that may end a step. If the script has its own monitor, stop instead."""
        if self._discovery.script_watches():
            self._is_disabled = True
            self._process.explain(
                "leaving the training alone", "the script watches its model itself"
            )
            send_warnings_to_stderr(False)
            for other in self._discovery.open:
                other.abandon()
        else:
            action(*args)
            training.raise_any_fault()


def _cleared_by(owner: Any) -> set[int]:
    """Return the ids of the parameters whose gradients `owner.zero_grad()` clears."""
    return set(
        map(id, owner.parameters()) if isinstance(owner, nn.Module) else parameters_by_id(owner)
    )


def _with_inputs(call: Any, inputs: tuple[Tensor, ...]) -> Call:
    """Return a call of `autograd.grad` with its `inputs` argument replaced."""
    if "inputs" in call.keywords:
        return functools.partial(call, inputs=inputs)
    return functools.partial(call.func, call.args[0], inputs, *call.args[2:], **call.keywords)


skip_dynamo_frames(Follower._guarded)
skip_dynamo_frames(
    *(method for name, method in vars(Follower).items() if not name.startswith("_")),
    recursive=False,
)
