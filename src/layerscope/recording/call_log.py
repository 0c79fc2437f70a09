"""The storage of the `ActivationStats` drop-ins: one row per module call, kept on the device."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from torch import nn

from ..data.summary import Array, Summary, concatenate
from ..hooks import compiled
from ..hooks.module_hooks import GuardedHook, Handles, Shortcut
from ..kernels import _native, dispatch, rows
from ..kernels.binning import Binning
from ..kernels.gate import Unreadable, readable_parts
from ..kernels.native import frames_of
from ..kernels.streams import streams_of
from ..kernels.torch_private import unobserved

Label = TypeVar("Label")
Store = Callable[[], None]
"""A function that puts results where the user reads them. It is retried after an interrupt."""

_PAGE_ROWS = 1024
_NUMBER, _TAG = range(2)
_NO_CALL = _native.CallRows.IN_PROGRESS - 1  # the tag of a row that is unused, or has been read


class _Page(NamedTuple):
    """A fixed-size block of rows, one row per call."""

    rows: list[torch.Tensor]
    """One tensor of rows for each binning."""
    calls: Array
    """The call's sequence number and the tag of its label, for each row."""


class _Lane:
    """The pages of rows for the calls on one stream of one device."""

    def __init__(self, device: torch.device, binnings: tuple[Binning, ...]) -> None:
        self.pages: list[_Page] = []
        self._streams, self._binnings = streams_of(device), binnings
        self._stream = self._streams.current()
        page = self._new_page()
        targets: list[Any] = [
            dispatch.RowWriter(*pair).target for pair in zip(page.rows, binnings, strict=True)
        ]
        self.native = _native.CallRows(targets if all(targets) else [])
        self._use_page(page)

    def add(self, parts: list[torch.Tensor], tag: int) -> None:
        if len(parts) == 1 and self.native.add_usual(parts[0], None, tag):
            return
        while (index := self.native.reserve()) < 0:
            self._use_page(self._new_page())
        page = self.pages[-1]
        for page_rows, binning in zip(page.rows, self._binnings, strict=True):
            with unobserved():
                writer = dispatch.RowWriter(page_rows[index], binning)
            for part, frame in zip(parts, frames_of(len(parts)), strict=True):
                writer.add(part, None, frame)
        page.calls[index, _TAG] = tag

    def read(self, unread: list[tuple[_Page, Array]]) -> list[Summary]:
        """Copy the given rows to the host, and return one summary per binning.

        The host waits only once, however many rows there are.
        """
        if current := self._streams.current():
            current.wait_stream(self._stream)
        with unobserved():
            copies = [
                [self._streams.to_host(one[at[0] : at[-1] + 1]) for one in page.rows]
                for page, at in unread
            ]
        summaries, dtype = [], rows.moment_dtype(self._streams.device)
        for which, binning in enumerate(self._binnings):
            pairs = zip(copies, unread, strict=True)
            words = [own[which].wait().array[at - at[0]] for own, (_, at) in pairs]
            summaries.append(rows.read_rows(np.concatenate(words), binning, dtype))
        return summaries

    def _new_page(self) -> _Page:
        made = [rows.new_rows((_PAGE_ROWS,), one, self._streams.device) for one in self._binnings]
        return _Page(made, np.full((_PAGE_ROWS, 2), _NO_CALL, np.int64))

    def _use_page(self, page: _Page) -> None:
        self.pages.append(page)
        addresses = [one.data_ptr() for one in page.rows]
        self.native.use_pages(addresses, page.calls.ctypes.data, _PAGE_ROWS)


class CallLog(Generic[Label]):
    """A log of calls: a label for each, and its tensor's summary under one or two binnings."""

    def __init__(self, *binnings: Binning) -> None:
        self._binnings = binnings
        self._lanes: dict[tuple[torch.device, object], _Lane] = {}
        self._last_lane: _Lane | None = None
        self._tags = itertools.count()
        self._labels: dict[int, Label] = {}  # the labels of individual calls, by tag
        self._shared: dict[Hashable, int] = {}  # the tags of the labels that shortcuts use
        self._unstored: tuple[Store, list[tuple[_Page, Array]]] | None = None
        self._relabelled: dict[_Lane, int] = {}  # the number of finished pages in each lane
        self._shortcut_calls = 0  # the count at the last `relabel`
        self._lock = threading.RLock()

    def add(self, x: torch.Tensor, label: Label) -> None:
        """Log one call. If `x` cannot be read, raise `Unreadable` and add nothing."""
        parts = readable_parts(x)
        streams = streams_of(parts[0].device)
        if streams.is_capturing():
            raise Unreadable(
                "statistics per call cannot be recorded inside a CUDA graph, because a replay "
                "runs no hooks; use layerscope.watch instead"
            )
        key = streams.device, streams.handle()
        with self._lock:
            if key not in self._lanes:
                self._lanes[key] = _Lane(streams.device, self._binnings)
            self._last_lane, tag = self._lanes[key], next(self._tags)
            self._labels[tag] = label
            self._last_lane.add(parts, tag)

    def shortcut(self, arguments: int, conditions: Any, label: Hashable) -> Shortcut | None:
        """Return a native fast path that logs calls like the last call, all under one label."""
        with self._lock:
            if self._last_lane is None:
                return None
            tag = self._shared.setdefault(label, -1)
            if tag < 0:
                tag = self._shared[label] = next(self._tags)
            return Shortcut(arguments, tuple(conditions), self._last_lane.native, tag)

    def relabel(self, own_label: Callable[[Any], Label]) -> None:
        """Give each new call logged by a shortcut its own label, without waiting for the device."""
        if not self._shared or self._shortcut_calls == (calls := self._count_calls()):
            return
        with self._lock:
            self._shortcut_calls = calls
            shared, found = {tag: label for label, tag in self._shared.items()}, []
            for lane in self._lanes.values():
                for page in lane.pages[self._relabelled.get(lane, 0) :]:
                    at = np.flatnonzero(np.isin(page.calls[:, _TAG], list(shared), kind="table"))
                    found += [(*page.calls[row].tolist(), page.calls[row]) for row in at.tolist()]
                self._relabelled[lane] = len(lane.pages) - 1
            for _, tag, call in sorted(found, key=lambda one: one[_NUMBER]):
                self._labels[new := next(self._tags)] = own_label(shared[tag])
                call[_TAG] = new

    def drain(self, prepare: Callable[..., Store]) -> None:
        """Wait for the device, and hand over the calls logged since the last drain, in order.

        `prepare` gets the calls' labels, followed by their summaries for each binning. It returns
        the function that stores them.
        """
        with self._lock:
            self._store()
            unread = {
                lane: found for lane in self._lanes.values() if (found := _unread_rows(lane.pages))
            }
            if not unread:
                return
            pages = [one for found in unread.values() for one in found]
            calls = np.concatenate([page.calls[at] for page, at in pages])
            order = np.argsort(calls[:, _NUMBER])
            known = self._labels | {tag: label for label, tag in self._shared.items()}
            labels = [known[tag] for tag in calls[order, _TAG].tolist()]
            by_lane = [lane.read(found) for lane, found in unread.items()]
            summaries = [concatenate(list(parts))[order] for parts in zip(*by_lane, strict=True)]
            self._unstored = prepare(labels, *summaries), pages
            self._store()

    def _count_calls(self) -> int:
        return sum(lane.native.shortcut_calls for lane in list(self._lanes.values()))

    def _store(self) -> None:
        """Store the drained results, if any, and release their rows."""
        if self._unstored:
            store, pages = self._unstored
            store()
            for page, at in pages:
                page.calls[at, _TAG] = _NO_CALL
            for lane in self._lanes.values():
                waiting = [p for p in lane.pages[:-1] if (p.calls[:, _TAG] > _NO_CALL).any()]
                lane.pages = [*waiting, lane.pages[-1]]
            self._labels, self._relabelled, self._unstored = {}, {}, None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty log. An owner that can be pickled must drain the log first."""
        return CallLog, self._binnings


def _unread_rows(pages: list[_Page]) -> list[tuple[_Page, Array]]:
    found = ((page, np.flatnonzero(page.calls[:, _TAG] >= 0)) for page in pages)
    return [(page, at) for page, at in found if len(at)]


class CallTap:
    """A drop-in's forward hook on one module, for eager and compiled code.

    Subclasses define `after` for eager calls, `trace` for Dynamo's tracing, and `take` for the
    tensors that a compiled graph then emits. Unlike a monitor's hooks, these hooks raise their
    errors.
    """

    def __init__(self, module: nn.Module) -> None:
        self.handles = compiled.HandleTensors(self._route, needs_host=True)
        self.switch = _native.Switch(1)
        self.module = weakref.ref(module)
        hook = GuardedHook(raise_error, self.after, self.trace)
        self.hook = weakref.ref(hook)
        self._attached = Handles([compiled.subscribe(self._before_compiling)])
        self._attached.append(hook.attach(module, self.switch, before=False))

    def remove(self) -> None:
        self._attached.remove()

    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        raise NotImplementedError

    def trace(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        raise NotImplementedError

    def take(self, module: Any, x: torch.Tensor, path: str) -> None:
        raise NotImplementedError

    def _route(self, place: compiled.TensorTag) -> compiled.Route:
        tap, module = weakref.ref(self), self.module

        def take(x: torch.Tensor, *frame: Any) -> None:
            if (owner := tap()) and place.placement != compiled.PARTIAL:
                owner.take(module(), x, place.path)

        return compiled.Route(take, raise_error)

    def _before_compiling(self) -> bool:
        return False


def raise_error(error: Exception) -> NoReturn:
    raise error
