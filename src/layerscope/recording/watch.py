"""`watch`: checks its arguments, builds the recorder and attaches the hooks."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..history import whole_number
from ..kernels.binning import checked_binning
from ..kernels.dispatch import require_kernels
from ..sites import FROZEN, MODULE_KINDS, PARAMETER_KINDS, Site, checked_kinds
from . import compiled
from .catalog import Catalog
from .channel_book import ChannelBook, ChannelChoice
from .collector import Collector
from .hooks import InputTap, NamedTap, OutputTap
from .monitor import Monitor
from .outlets import Outlets
from .parameters import ParameterTap
from .recorder import Recorder
from .scaling import LossScale
from .selection import Selector, parameter_places, select, unwrapped


def watch(
    model: nn.Module,
    modules: Selector = None,
    *,
    kinds: Iterable[str] = ("activation", "gradient"),
    every: int = 1,
    bins: int = 40,
    bins_range: tuple[float, float] = (-10, 10),
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scaler: torch.amp.GradScaler | None = None,
    channels: ChannelChoice = False,
    path: str | os.PathLike[str] | None = None,
    buffer_bytes: int = 16 << 20,
    history_bytes: int = 512 << 20,
) -> Monitor:
    """Starts recording what the model's layers do. Call `step()` on the result after each step.

    Args:
        modules: None for all leaves; else a name or glob, a class, a module, a
            `(name, module) -> bool` function, or a list of those.
        kinds: Any of "input", "activation", "gradient" (of the output), "weight",
            "weight_gradient" and "update". "update" copies the weights during the optimizer's step.
        every: Records steps 0, every, 2 * every, ...; other steps read no tensor.
        bins: The histogram's bins, 1 to 4,096.
        bins_range: The histogram's range. Values outside it are clamped into the end bins.
        optimizer: One or several, whose steps "weight_gradient" and "update" follow.
        scaler: With it, gradients are recorded unscaled and skipped steps are marked.
        channels: True also keeps each activation's non-zero count and RMS by channel. In its
            place, give the channels' dimension, or a dict of those by name or glob.
        path: A directory that every recorded step is written to, for `load`.
        buffer_bytes: Device memory for ended steps, which move to the host when it is full.
        history_bytes: Host memory for each mode's history. Past it, the oldest steps merge.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> with watch(model, nn.ReLU) as monitor:
    ...     model(torch.randn(3, 4)).sum().backward()
    ...     monitor.step()
    >>> monitor.history()["1", "gradient"].mean
    array([1.])
    """
    binning, kinds = checked_binning(bins, bins_range), checked_kinds(kinds)
    every, buffer_bytes = whole_number("every", every), whole_number("buffer_bytes", buffer_bytes)
    history_bytes = whole_number("history_bytes", history_bytes)
    optimizers, loss_scale = _checked_optimizers(optimizer), _checked_scaler(scaler)
    chosen = select(model, modules)
    catalog, places = _catalog(model, chosen, modules is None, kinds)

    book = None if channels is False else ChannelBook(catalog, chosen, channels)
    recorder = Recorder(
        catalog, Collector(catalog, history_bytes), binning, every, buffer_bytes, loss_scale, book
    )
    outlets = Outlets(recorder, path, max(history_bytes // 2, 8 * buffer_bytes))

    compiled.prepare()
    for device in {x.device for x in itertools.chain(model.parameters(), model.buffers())}:
        if device.type not in ("cpu", "meta"):
            require_kernels(device)
            recorder.pool(device)  # now, since the model's first run may be a graph's capture
    handles = []
    for name, module in chosen.items():
        if "input" in kinds:
            handles.append(InputTap(recorder, name).attach(module))
        if "activation" in kinds or "gradient" in kinds:
            handles.append(OutputTap(recorder, name).attach(module, kinds))
    parameters = ParameterTap(recorder, places, kinds) if places else None
    if parameters:
        handles += parameters.attach(optimizers)
    return Monitor(recorder, handles, NamedTap(recorder, ""), parameters, outlets)


def _catalog(
    model: nn.Module, chosen: dict[str, nn.Module], whole_model: bool, kinds: Sequence[str]
) -> tuple[Catalog, dict[str, tuple[nn.Module, str]]]:
    places = {}
    if set(kinds) & set(PARAMETER_KINDS):
        places = parameter_places(model, None if whole_model else chosen.values())
    watched = [Site(name, kind) for name in chosen for kind in kinds if kind in MODULE_KINDS]
    watched += [Site(name, kind) for name in places for kind in kinds if kind in PARAMETER_KINDS]
    if not watched:
        raise ValueError(
            f"the chosen modules have no parameters, so {', '.join(kinds)} has no site"
        )
    types = {name: type(module).__name__ for name, module in chosen.items()}
    for name, (module, attribute) in places.items():
        types[name] = "Parameter" if getattr(module, attribute).requires_grad else FROZEN
    return Catalog(unwrapped(model), watched, types), places


def _checked_optimizers(optimizer: Any) -> list[Optimizer]:
    given = (
        []
        if optimizer is None
        else optimizer
        if isinstance(optimizer, list | tuple)
        else [optimizer]
    )
    # Accelerate and Lightning wrap the optimizer that really steps.
    inner = [getattr(one, "optimizer", one) for one in given]
    for one in inner:
        if not isinstance(one, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(one).__name__}")
    return inner


def _checked_scaler(scaler: Any) -> LossScale | None:
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}")
    return LossScale(scaler) if scaler is not None and scaler.is_enabled() else None
