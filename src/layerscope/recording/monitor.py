"""`watch`, and the Monitor that it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..history import History, check_mode, whole_number
from ..kernels.binning import checked_binning
from ..sites import MODULE_KINDS, Site
from .hooks import InputTap, OutputTap
from .recorder import Recorder
from .selection import Selector, select, unwrapped


class Monitor:
    """Records a model's statistics step by step. `watch` makes one."""

    def __init__(
        self,
        recorder: Recorder,
        handles: list[RemovableHandle],
        watched: list[Site],
        module_types: dict[str, str],
    ) -> None:
        self._recorder = recorder
        self._handles = handles
        self._watched = tuple(watched)
        self._module_types = module_types

    def step(self) -> None:
        """Ends the step. It never waits for the device, and does nothing after `close`."""
        if not self._recorder.closed:
            self._recorder.end_step()

    def history(self, mode: str | None = None) -> History:
        """Waits for the device and returns what was recorded, with the open step if it has any.

        `mode` is "train" or "eval". By default it is train, unless only eval has records.
        """
        check_mode(mode)
        history = self._recorder.history(mode)
        return dataclasses.replace(history, _watched=self._watched, module_types=self._module_types)

    def close(self) -> None:
        """Removes every hook. `history` still works."""
        while self._handles:
            self._handles.pop().remove()
        if not self._recorder.closed:
            self._recorder.close()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def watch(
    model: nn.Module,
    modules: Selector = None,
    *,
    kinds: Iterable[str] = ("activation", "gradient"),
    every: int = 1,
    bins: int = 40,
    bins_range: tuple[float, float] = (-10, 10),
    buffer_bytes: int = 16 << 20,
    history_bytes: int = 512 << 20,
) -> Monitor:
    """Starts recording what the model's layers do. Call `step()` on the result after each step.

    Args:
        modules: None for all leaves; else a name or glob, a class, a module, a
            `(name, module) -> bool` function, or a list of those.
        kinds: Any of "input", "activation" and "gradient" (of the output).
        every: Records steps 0, every, 2 * every, ...; other steps read no tensor.
        bins: The histogram's bins, 1 to 4,096.
        bins_range: The histogram's range. Values outside it are clamped into the end bins.
        buffer_bytes: Memory on each device for ended steps, which move to the host when it is full.
        history_bytes: Host memory for each mode's history. Past it, the oldest steps merge.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> with watch(model, nn.ReLU) as monitor:
    ...     model(torch.randn(3, 4)).sum().backward()
    ...     monitor.step()
    >>> monitor.history()["1", "gradient"].mean
    array([1.])
    """
    binning = checked_binning(bins, bins_range)
    kinds = [kinds] if isinstance(kinds, str) else list(dict.fromkeys(kinds))
    if not kinds or any(kind not in MODULE_KINDS for kind in kinds):
        raise ValueError(f"kinds must be some of {', '.join(MODULE_KINDS)}, got {kinds!r}")
    chosen = select(model, modules)
    watched = [Site(name, kind) for name in chosen for kind in kinds]
    recorder = Recorder(
        binning,
        whole_number("every", every),
        len(watched),
        whole_number("buffer_bytes", buffer_bytes),
        whole_number("history_bytes", history_bytes),
    )
    for device in {p.device for module in chosen.values() for p in module.parameters()}:
        if device.type not in ("cpu", "meta"):
            recorder.pool(device)  # now, since the model's first run may be a graph's capture
    root = unwrapped(model)
    handles = []
    for name, module in chosen.items():
        if "input" in kinds:
            handles.append(InputTap(recorder, root, name).attach(module))
        if "activation" in kinds or "gradient" in kinds:
            handles.append(OutputTap(recorder, root, name, kinds).attach(module))
    return Monitor(
        recorder, handles, watched, {name: type(module).__name__ for name, module in chosen.items()}
    )
