"""The Monitor: what a training loop holds."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..history import History, check_mode, whole_number
from ..kernels.torch_private import never_a_compiled_frame
from . import distributed
from .batch import SKIPPED
from .hooks import NamedTap, NotCopied
from .outlets import Outlets
from .parameters import ParameterTap
from .probe import Probe
from .recorder import Recorder

_STATE_VERSION = 1


class Monitor:
    """Records a model's statistics step by step. `watch` makes one."""

    def __init__(
        self,
        recorder: Recorder,
        handles: list[RemovableHandle],
        named: NamedTap,
        parameters: ParameterTap | None,
        outlets: Outlets,
    ) -> None:
        self._recorder = recorder
        self._handles = handles
        self._named = named
        self._parameters = parameters
        self._outlets = outlets
        self._skipped = Probe(recorder, SKIPPED)
        self._taken_names = frozenset(
            n for n, kind in recorder.catalog.watched if kind == "activation"
        )

    def step(self) -> None:
        """Ends the step. It never waits for the device, and does nothing after `close`."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.step)()
        recorder = self._recorder
        if recorder.closed:
            return
        self._outlets.before_step_ends()
        if self._parameters:
            self._parameters.end_step()
        for flag in recorder.loss_scale.end_step() if recorder.loss_scale else ():
            if recorder.on:
                self._skipped.record(flag)
        recorder.end_step()

    def record(self, name: str, tensor: torch.Tensor) -> None:
        """Records any other tensor as the site `(name, "activation")`, also in compiled code.

        >>> import layerscope
        >>> monitor = layerscope.watch(torch.nn.ReLU())
        >>> monitor.record("logits", torch.tensor([1.0, 3.0]))
        >>> monitor.history()["logits", "activation"].mean
        array([2.])
        """
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"record takes a name and a tensor, got {type(name)} and {type(tensor)}"
            )
        if name in self._taken_names:
            raise ValueError(f"{name!r} is a watched module's name; record under another one")
        self._named(name, tensor)

    def history(self, mode: str | None = None) -> History:
        """Waits for the device and returns this rank's records, with the open step if it has any.

        `mode` is "train" or "eval". By default it is train, unless only eval has records.
        """
        check_mode(mode)
        return self._recorder.history(mode)

    def gather(self, group: Any = None, mode: str | None = None) -> History:
        """All ranks' histories merged. A collective: every rank of `group` calls it and gets it."""
        return distributed.gather(self.history, mode, group)

    def flush(self) -> None:
        """With a `path`, waits until all ended steps are safely on the disk, or warns."""
        if not self._recorder.closed:
            self._outlets.flush()

    def subscribe(self, listener: Callable[[History], object]) -> None:
        """Has a background thread pass this rank's ended steps to `listener`, a few at a time.

        That happens about every 15 seconds, and at `flush` and `close`. If it raises there is a
        warning, and it gets those steps again.
        """
        if self._recorder.closed:
            raise ValueError("this monitor is closed; call watch() again")
        self._outlets.add(getattr(listener, "__qualname__", "a subscriber"), listener)

    def state_dict(self) -> dict[str, int]:
        """What to keep in a checkpoint. It flushes, so that the run is whole up to there."""
        self.flush()
        return {"version": _STATE_VERSION, "step": self._recorder.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a checkpoint's step. Later steps on the disk move to `_superseded`."""
        if not isinstance(state, Mapping) or "step" not in state:
            raise ValueError(f"expected what monitor.state_dict() returned, got {state!r}")
        if state.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise ValueError(f"this state has version {state['version']}; upgrade layerscope")
        if self._recorder.closed:
            raise ValueError("this monitor is closed; call watch() again")
        step = whole_number("step", state["step"], least=0)
        self._outlets.resume(step)
        self._recorder.go_to(step)

    def close(self) -> None:
        """Removes every hook, and writes what is left. `history` still works."""
        while self._handles:
            self._handles.pop().remove()
        if not self._recorder.closed:
            self._outlets.close()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its monitor, to call `record`, can be copied. No copy is watched."""
        return types.SimpleNamespace, (), {"record": NotCopied()}


never_a_compiled_frame(Monitor.step, Monitor.record)
