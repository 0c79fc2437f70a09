"""Replay of an incident, to find the operation that produces the first NaN or Inf.

An incident holds the *calls* of a faulty training step: the saved inputs of its forward passes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..analysis.diagnosis.findings import Finding
from ..data.kinds import FORWARD_KINDS
from ..data.sites import shown
from ..hooks.module_hooks import hooks_removed_from
from ..hooks.outputs import floating_tensors_in
from ..hooks.selection import named_modules, unwrapped
from ..kernels.torch_private import (
    TorchDispatchMode,
    backward_pass_id,
    forward_trace_of_current_node,
)
from ..notices import first_line
from .call_files import read_field
from .calls import Call
from .listening import state_preserved
from .values import dtype_named, mapped

_LIBRARY_DIRECTORIES = tuple(
    f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent)
)
_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+), in .*\n *(.*)')


@dataclasses.dataclass(frozen=True)
class Replay:
    """The result of `Incident.replay`, which prints as a sentence.

    `operation`, `module`, `file`, `line` and `source` are None unless a single operation caused the
    fault.

    Attributes:
        message: A description of what happened.
        repeats: Whether the replay found a NaN or Inf.
        call: The index in `incident.calls` of the call that had the NaN or Inf.
        operation: The operator that produced the value, such as "aten.div.Tensor".
        module: The name of the module that was running, or None in the backward pass.
        file: The source file that called the operator.
        line: The line number in that file.
        source: The text of that line.
    """

    message: str
    repeats: bool = False
    call: int | None = None
    operation: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None

    def __repr__(self) -> str:
        return self.message


class _NonFiniteFinder(TorchDispatchMode):
    """A dispatch mode that finds the first operation to produce a NaN, and any earlier Inf."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[str] = []
        self.found: dict[str, Replay] = {}
        self.backward_error: str | None = None
        self.call = 0

    def enter_module(self, name: str, *hook_arguments: Any) -> None:
        self.running.append(name)

    def leave_module(self, *hook_arguments: Any) -> None:
        self.running.pop()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Operators such as `empty_like` return uninitialized memory, which may hold NaNs.
        should_check = "NaN" not in self.found and "empty" not in str(operator)
        inputs = [x for _, x in floating_tensors_in((args, kwargs)) if should_check]
        had_nan, had_inf = _any_element(inputs, torch.isnan), _any_element(inputs, torch.isinf)
        result = operator(*args, **(kwargs or {}))
        results = [x for _, x in floating_tensors_in(result) if should_check and not had_nan]
        if _any_element(results, torch.isnan):
            self._note("NaN", operator)
        elif (
            inputs
            and not had_inf
            and "Inf" not in self.found
            and _any_element(results, torch.isinf)
        ):
            # An Inf that is passed as a scalar is deliberate, as in `masked_fill(mask, -inf)`.
            is_mask = any(isinstance(value, float) and np.isinf(value) for value in args)
            if not is_mask:
                self._note("Inf", operator)
        return result

    def _note(self, what: str, operator: Any) -> None:
        is_backward = backward_pass_id() != -1
        stack = forward_trace_of_current_node() if is_backward else traceback.format_stack()
        file, line, source = _line_to_blame(stack)
        module = self.running[-1] if self.running and not is_backward else None
        where = "in the backward pass of" if is_backward else f"in {shown(module or '')}, at"
        message = (
            f"In call {self.call}, {operator} makes the first {what}, {where} {file}:{line}: "
            f"{source}"
        )
        self.found[what] = Replay(
            message, True, self.call, str(operator), module, file, int(line), source
        )


def _line_to_blame(stack: list[str]) -> tuple[str, ...]:
    """Return the file, line number and source of the innermost frame in the user's code.

    If the model consists only of torch's layers, use the innermost frame of those layers.
    """
    frames = [match.groups() for text in stack if (match := _FRAME_PATTERN.search(text))]
    # Skip the frames of the code that started the replay.
    frames = frames[next((at for at, frame in enumerate(frames) if frame[0] == __file__), 0) :]
    user_frames = [frame for frame in frames if not frame[0].startswith(_LIBRARY_DIRECTORIES)]
    layers = [f for f in frames if "/nn/modules/" in f[0] and not f[0].endswith("module.py")]
    return (user_frames or layers or [("", "0", "")])[-1]


def _any_element(tensors: Sequence[Tensor], test: Any) -> bool:
    """Return whether `test` is true for any element of the tensors.

    Sparse tensors and one-byte dtypes are skipped.
    """
    return any(x.layout == torch.strided and x.itemsize > 1 and test(x).any() for x in tensors)


def replay_calls(
    model: nn.Module,
    files: Sequence[Path],
    calls: Sequence[Call],
    finding: Finding,
    has_all_calls: bool,
) -> Replay:
    """Replay an incident's calls on a model, and describe where the first NaN or Inf arises.

    `files` has the file of each call. `has_all_calls` is False if some of the step's calls were not
    saved.
    """
    modules, model = named_modules(model), unwrapped(model)
    first_inf = None
    for number, call in enumerate(calls):
        if call.name not in modules:
            raise ValueError(
                f"the incident holds a call of the module {call.name!r}, but this model has no "
                f"{call.name!r}; pass the model that was being trained"
            )
        for name, value in (("args", call.args), ("kwargs", call.kwargs)):
            for path, x in floating_tensors_in(value):
                if count := int(x.isnan().sum()):
                    message = (
                        f"The batch itself is at fault: {name}{path} of call {number} has "
                        f"{count:,} NaN."
                    )
                    return Replay(message, True, number)
                # An Inf in the batch may be deliberate, so the calls are still run.
                if first_inf is None and (count := _count_infs_unless_mask(x)):
                    first_inf = f"{name}{path} of call {number} has {count:,}"
    result = _first_fault(model, modules, files, calls, finding, has_all_calls)
    if first_inf:
        message = f"{result}\nThe batch already holds Inf: {first_inf}."
        return dataclasses.replace(result, message=message)
    return result


def _count_infs_unless_mask(x: Tensor) -> int:
    """Count the infinite values, or return 0 for an additive mask, which holds only 0 and -Inf."""
    if x.itemsize == 1:  # torch lacks these operators for float8
        x = x.float()
    count = int(x.isinf().sum())
    is_mask = count and not x.is_complex() and x.isneginf().sum() == x.bool().sum()
    return 0 if is_mask else count


def _first_fault(
    model: nn.Module,
    modules: dict[str, nn.Module],
    files: Sequence[Path],
    calls: Sequence[Call],
    finding: Finding,
    has_all_calls: bool,
) -> Replay:
    """Run the calls, and describe the first operation that makes a NaN or Inf, or why none does."""
    if nan_weights := [name for name, p in model.named_parameters() if p.isnan().any()]:
        return Replay(
            f"The fault cannot be repeated, because the weights have changed: {len(nan_weights)} "
            f"of them now hold NaN, starting with {nan_weights[0]}. Load a checkpoint from "
            f"before step {finding.step}, and replay with that."
        )
    finder = _NonFiniteFinder()
    with contextlib.ExitStack() as cleanup:
        # An open monitor must not record the replay.
        cleanup.enter_context(hooks_removed_from(model.modules()))
        for name, module in modules.items():
            cleanup.callback(setattr, module, "training", module.training)
            enter = functools.partial(finder.enter_module, name)
            cleanup.enter_context(module.register_forward_pre_hook(enter))
            cleanup.enter_context(module.register_forward_hook(finder.leave_module))
        cleanup.enter_context(state_preserved(model))
        cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        for finder.call, (file, call) in enumerate(zip(files, calls, strict=True)):
            placeholders: list[str] = []  # descriptions of the arguments that could not be saved
            mapped((call.args, call.kwargs), lambda x: x, placeholders.append)
            try:
                _replay_call(modules, file, call, finder)
            except Exception as error:
                if not placeholders:
                    raise
                return Replay(
                    f"Call {finder.call} cannot be repeated, since {placeholders[0]} was not kept: "
                    f"{first_line(error)}"
                )
            if "NaN" in finder.found:
                break
    nan, inf = finder.found.get("NaN"), finder.found.get("Inf")
    if nan and inf:
        return dataclasses.replace(nan, message=f"{nan}\nBefore that: {inf}")
    if found := nan or inf:
        return found
    if finding.code != "non_finite":
        where = "" if finding.example is None else " Its example is in incident.example."
        return Replay(
            f"Step {finding.step} runs again, and all values stay finite. This "
            f"incident has the code {finding.code!r}, which is not caused by a single "
            f"operation.{where}"
        )
    if not has_all_calls:
        return Replay(
            f"No NaN or Inf arises now, but some calls of step {finding.step} were not kept. "
            "Raise incident_bytes to keep them."
        )
    if finder.backward_error and finding.kind not in FORWARD_KINDS:
        return Replay(
            "No NaN or Inf arises in the forward pass, and the backward pass could not be "
            f"repeated: {finder.backward_error}"
        )
    otherwise = "outside the model, as in its loss"
    if finding.kind in FORWARD_KINDS:
        otherwise = "in the update just before that step"
    return Replay(
        f"No NaN or Inf arises now. If the weights have changed since step {finding.step}, "
        "replay with a checkpoint from just before it. If you already did, the fault lies "
        f"{otherwise}."
    )


def _replay_call(
    modules: dict[str, nn.Module], file: Path, call: Call, finder: _NonFiniteFinder
) -> None:
    """Run one call forward and backward, with its saved train/eval, autocast and RNG state."""
    module, setting = modules[call.name], read_field(file, "setting")
    device = next(module.parameters(), torch.empty(0)).device
    args, kwargs = mapped((call.args, call.kwargs), lambda x: x.to(device), lambda text: None)
    for name, submodule in modules.items():
        submodule.training = setting["training"] != (name in setting["in_other_mode"])
    _restore_random_state(read_field(file, "random_states"), device)
    with contextlib.ExitStack() as inside:
        inside.enter_context(torch.set_grad_enabled(setting["has_gradients"]))
        # Anomaly mode stores each node's forward stack trace, which locates a NaN in backward.
        inside.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        inside.enter_context(finder)
        cast = setting["autocast"].get(device.type)
        with torch.autocast(device.type, dtype_named(cast)) if cast else contextlib.nullcontext():
            output = module(*args, **kwargs)
        # The loss function is unknown, so random nonzero gradients replace the loss's gradient.
        outputs = [x for _, x in floating_tensors_in(output) if x.requires_grad]
        weights = [p for p in module.parameters() if p.requires_grad]
        if outputs and weights and "NaN" not in finder.found:
            grad_outputs = [torch.rand_like(x) / x.numel() for x in outputs]
            try:
                torch.autograd.grad(outputs, weights, grad_outputs, allow_unused=True)
            except RuntimeError as error:  # reentrant checkpoints reject autograd.grad
                finder.backward_error = first_line(error)


def _restore_random_state(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
