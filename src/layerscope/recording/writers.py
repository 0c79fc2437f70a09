"""The writers that add each site's tensors to that site's rows."""

from __future__ import annotations

import functools
import math
import types
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..caching import cached_property
from ..data.batches import Label, Source
from ..data.kinds import KIND
from ..hooks import distributed
from ..hooks.distributed import is_dtensor, local_replica, owned_shard
from ..hooks.module_hooks import GuardedHook, Shortcut
from ..hooks.outputs import Shape, equivalent_base, on_gradient_in_any_shape
from ..hooks.padding import Mask, mask_key
from ..kernels import _native, dispatch
from ..kernels._native import Target
from ..kernels.gate import Unreadable, readable_parts
from ..kernels.native import Frame, address, frames_of
from ..kernels.streams import streams_of
from ..kernels.torch_private import (
    OwnHooks,
    hooks_of,
    is_plainly_readable,
    local_shard,
    skip_dynamo_frames,
    unobserved,
    view_base,
)
from .session import Session
from .sheets import RowBuffer

MAX_CHANNELS = 1 << 16

GradientFrame = tuple[Shape, Mask | None, tuple["SiteWriter", ...], "weakref.ref[Tensor] | None"]
"""The data bound to a gradient hook: (shape, mask, other sites that share the hook, output).

The output's shape and the weak reference to the output are set only if the output is a view and the
hook is on its base. csrc/python/hook.h also reads this tuple.
"""
_NO_FRAME: GradientFrame = None, None, (), None


def writer_for(session: Session, source: Source) -> SiteWriter:
    """Return the session's writer for this source, creating it on first use."""
    if source not in session.writers:
        session.writers.setdefault(source, SiteWriter(session, source))
    return session.writers[source]


def record_each(pairs: list[tuple[SiteWriter, Tensor]], loss_scale: Tensor | None) -> int:
    """Record many tensors in few launches, and return how many of them could not be read."""
    found = [writer.usual_target(x) for writer, x in pairs]
    if loss_scale is not None:
        found = [
            entry if entry and entry[1].device == loss_scale.device else None for entry in found
        ]
    usual = [(index, *entry) for index, entry in enumerate(found) if entry]
    targets, tensors = [entry[1] for entry in usual], [entry[2] for entry in usual]
    rejected = {
        usual[position][0] for position in Target.add_each(targets, tensors, address(loss_scale))
    }
    unread = 0
    for index, (writer, x) in enumerate(pairs):
        if not found[index] or index in rejected:
            unread += not writer.record_any(x, loss_scale)
            if x.is_cuda and len(pairs) > 1:
                dispatch.prepare_batches(x)
    return unread


class SiteWriter:
    """The writer of one site's tensors. A tensor that cannot be read gives one warning.

    The first plain tensor goes through all checks and finds its row. Later tensors take a fast
    path, straight to that row's native target.
    """

    def __init__(self, session: Session, source: Source) -> None:
        self.session, self._source, self._passes = session, source, session.passes
        self._kind, self._switch = KIND[source.site.kind], session.sheets.switches[source.interval]
        self._loss_scale = session.gradient_scale if self._kind.is_loss_scaled else None
        has_channels = session.sheets.axes and self._kind.has_channels
        self._channels = _ChannelWriter(session, source) if has_channels else None
        # By device, stream and replica group.
        self._rows: dict[tuple[object, ...], tuple[RowBuffer, dispatch.RowWriter]] = {}
        self._tokens: dict[tuple[object, ...], tuple[RowBuffer, Label]] = {}
        self.usual: Target | None = None
        """The fast path: a target that takes plain tensors with no more checks, unless paused."""
        self.mask_key = ""
        self._usual_shard: tuple[Any, Target] | None = None  # with the DTensor's placements

    @cached_property
    def gradient_hook(self) -> GuardedHook:
        return _GradientHook(self)

    def follow_scale(self) -> None:
        """Use the session's new loss scale. The native shortcut would not apply one."""
        if self._kind.is_loss_scaled:
            self._loss_scale = self.session.gradient_scale
            self.gradient_hook.set_shortcut(None)

    def record(self, x: Tensor | None, shape: Shape = None, mask: Mask | None = None) -> None:
        """Record a tensor, on the fast path if possible."""
        scale = self._loss_scale() if self._loss_scale else None
        if (
            not self.usual
            or self._passes.is_paused()
            or not self.usual.add_usual(x, address(scale), shape, mask, self.mask_key)
        ):
            self.record_any(x, scale, shape, mask)

    def record_shared(self, x: Tensor | None, frame: GradientFrame) -> None:
        """Record a gradient for all the sites that share its hook, reading it once if possible."""
        shape, mask, others, _ = frame
        targets: list[Any] = [writer.usual for writer in (self, *others)]
        if others and all(targets) and mask is None and not self._passes.is_paused():
            scale = address(self._loss_scale()) if self._loss_scale else 0
            if Target.add_to_all(targets, x, scale, shape):
                return
        for writer in (self, *others):
            writer.record(x, shape, mask)

    def record_gradient_of(self, x: Tensor, others: Any, mask: Mask | None) -> None:
        """Register a hook on `x` that records its gradient.

        `others` holds tensors that may share memory with `x`. Sites with the same output, such as
        an `nn.Identity` and the layer before it, share one hook.
        """
        if type(x) is Tensor:
            if x.grad_fn is None:
                return
            base = view_base(x)
            owner, frame = x, (None, mask, (), None)  # type: Tensor, GradientFrame
            if base is not None:
                owner, frame = base, (x.shape, mask, (), weakref.ref(x))
            if (hooks := hooks_of(owner)) is not None:
                if self._join_hook(hooks, x, base is not None, mask):
                    return
            elif base is None or equivalent_base(x, others) is base:
                hook = types.MethodType(self.gradient_hook, frame)
                if _native.add_first_gradient_hook(owner, hook):
                    return
        on_gradient_in_any_shape(x, others, functools.partial(self.record, mask=mask))

    def usual_target(self, x: Any) -> tuple[Target, Tensor] | None:
        """Return the fast-path target and this rank's shard of `x`, or None if there is none."""
        if self._usual_shard and is_dtensor(x) and x.placements == self._usual_shard[0]:
            return self._usual_shard[1], local_shard(x)
        return (self.usual, x) if self.usual else None

    def record_any(
        self,
        x: Tensor | None,
        loss_scale: Tensor | None,
        shape: Shape = None,
        mask: Mask | None = None,
    ) -> bool:
        """Record a tensor of any type or layout. Return False if it could not be read."""
        if x is None or self.session.is_stopped:
            return True
        try:
            # Note the execution order of sites, even of those that are not due in the first step.
            self.session.histories.order.setdefault((self._source.site, self._source.mode))
            self.session.optimizers.has_pass |= self._kind.owner == "module"
            # A CUDA graph must hold the kernels even if it is captured in an unrecorded step.
            is_due = self._switch.on or (x.is_cuda and streams_of(x.device).is_capturing())
            if is_due and not self._passes.is_paused():
                self._add(x, loss_scale, shape, mask)
            else:
                self.warm_up(x, shape, mask)
        except Exception as error:
            self.session.report(self._source.site, error)
            return False
        return True

    def warm_up(self, x: Tensor | None, shape: Shape = None, mask: Mask | None = None) -> None:
        """Load the kernels that a CUDA graph capture would need for `x`, without recording it."""
        if type(x) is Tensor and x.is_cuda and is_plainly_readable(x):
            keep = self._fitted_mask(mask, shape, x)
            self.session.guarded(self._source.site, self.session.sheets.warm_up, x, keep)

    def _join_hook(self, hooks: Any, x: Tensor, is_view: bool, mask: Mask | None) -> bool:
        """Share a tensor's only hook, if this session added it for the same output and mask.

        Return whether the hook is now shared.
        """
        if type(hooks) is not OwnHooks or len(hooks) != 1:
            return False
        hook, frame = (
            getattr(hooks[-1], "__func__", hooks[-1]),
            getattr(hooks[-1], "__self__", _NO_FRAME),
        )
        shape, its_mask, others, view = frame
        is_same = view is not None and view() is x and not hooks_of(x) if is_view else view is None
        first = hook.writer() if isinstance(hook, _GradientHook) else None
        if not (is_same and its_mask is mask and first and first.session is self.session):
            return False
        hooks[-1] = types.MethodType(hook, (shape, mask, (*others, self), view))
        return True

    def _fitted_mask(self, mask: Mask | None, shape: Shape, x: Any) -> Tensor | None:
        """Fit the padding mask to this tensor. Return None if there is no mask that applies."""
        if mask is None:
            return None
        name, fitted = self._source.site.name, self.session.padding.fitted
        return self.session.guarded("the mask", fitted, mask, name, shape or x.shape, x)

    def _add(self, whole: Any, loss_scale: Tensor | None, shape: Shape, mask: Mask | None) -> None:
        """Add this rank's part of a tensor to its row, allocating the row if necessary.

        This is the slow path. It also sets up the fast path where later tensors can use it.
        """
        source, sheets = self._source, self.session.sheets
        x: Any
        group: int | None
        if self._kind.is_read_on_every_rank and (found := local_replica(whole)):
            x, group = found
        elif (x := owned_shard(whole) if is_dtensor(whole) else whole) is None:
            return
        elif source.region:
            group = source.region.replica_group
        else:
            group = None if source.is_shard else self.session.peers.replica_group(self._kind, whole)
        parts = readable_parts(x)
        frames, keep = frames_of(len(parts)), None
        if x.is_nested:
            frames = [Frame(part=number) for number in range(len(parts))]
        elif len(parts) == 1:
            keep = self._fitted_mask(mask, shape, parts[0])
            frames = [Frame(shape, keep)]
        for part, frame in zip(parts, frames, strict=True):
            device = part.device
            key = device, streams_of(device).handle(), group
            if key not in self._rows:
                rank = distributed.rank() if distributed.is_running() else None
                if x is not whole and self._kind.owner != "module":
                    source = source._replace(region=distributed.region_of(whole))
                self._rows[key] = sheets.new_row(Label(source, rank, group), device)
            sheet, writer = self._rows[key]
            sheet.keep_if_captured()
            has_scale_here = loss_scale is None or loss_scale.device == device
            if loss_scale is not None and not has_scale_here:
                with unobserved():
                    loss_scale = loss_scale.to(device, non_blocking=device.type != "cpu")
            writer.add(part, loss_scale, frame)
        if len(parts) != 1:
            return
        if self._kind.counts_tokens:
            self._add_tokens(parts[0], (*key, len(x)))
        elif self._channels:
            if x.ndim and not x.is_nested:
                self._channels.add(parts[0], whole, keep)
        elif writer.target and has_scale_here and (loss_scale is not None or not self._loss_scale):
            if x is whole:
                self._set_fast_path(writer.target, device)
            else:
                self._usual_shard = whole.placements, writer.target

    def _set_fast_path(self, target: Target, device: torch.device) -> None:
        """Make `target` the fast path, and give the gradient hook a native shortcut to it."""
        if target is self.usual:
            return
        self.mask_key = mask_key(self._source.site.name, device)
        if self._kind.source == "backward" and not self._loss_scale:
            nobody_pauses = (self._passes, "paused_threads"), 0
            shortcut = Shortcut(1, (nobody_pauses,), target, mask_key=self.mask_key)
            self.gradient_hook.set_shortcut(shortcut)
        self.usual = target

    def _add_tokens(self, counts: Tensor, key: tuple[object, ...]) -> None:
        """Add the number of tokens per expert to this site's token rows."""
        sheets = self.session.sheets
        if key not in self._tokens:
            label = Label(self._source, None, None)
            self._tokens[key] = sheets.take(label, len(counts), counts.device, "tokens"), label
        sheet, label = self._tokens[key]
        sheet.keep_if_captured()
        with sheets.lock, unobserved():
            sheet.live_rows(label.rows)[:, 0].add_(counts.long() * sheet.stamp)


class _GradientHook(GuardedHook):
    """A tensor hook, which may be bound to a `GradientFrame`. It does not keep its writer alive."""

    def __init__(self, writer: SiteWriter) -> None:
        self.writer = weakref.ref(writer)

    def __call__(self, *arguments: Any) -> None:
        if is_compiling():  # compiled autograd traces tensor hooks
            return torch.compiler.disable(_GradientHook.__call__)(self, *arguments)
        if writer := self.writer():
            writer.record_shared(arguments[-1], arguments[0] if arguments[1:] else _NO_FRAME)


class _ChannelWriter:
    """The writer of one site's per-channel totals."""

    def __init__(self, session: Session, source: Source) -> None:
        self._session, self._source = session, source
        self._dims: dict[int, int | None] = {}  # by the number of dimensions
        self._totals: dict[torch.device, tuple[RowBuffer, Label]] = {}
        self._is_dropped = False

    def add(self, x: Tensor, whole: Any, keep: Tensor | None) -> None:
        """Add `x` to the totals. `x` is readable, and is `whole` or this rank's shard of it."""
        sheets, peers, site = self._session.sheets, self._session.peers, self._source.site
        if x.ndim not in self._dims and sheets.axes:
            self._dims[x.ndim] = sheets.axes.dimension(site.name, x)
        dim = self._dims[x.ndim]
        if self._is_dropped or dim is None or x.shape[dim] > MAX_CHANNELS:
            return self._drop()
        width = x.shape[dim]
        if x.device not in self._totals:
            label = Label(self._source, None, min(peers.ranks, default=None))
            label.is_split = peers.splits_channels(whole, dim, width)
            try:
                self._totals[x.device] = sheets.take(label, width, x.device, "channels"), label
            except Unreadable as reason:
                self._session.report(f"the channels of {site.name!r}", reason)
                return self._drop()
        sheet, label = self._totals[x.device]
        if len(label.rows) != width:
            return self._drop()
        if keep is not None and math.prod(x.shape[:dim]) < keep.numel():  # channels are tokens
            keep = None
        sheet.keep_if_captured()
        with sheets.lock:  # on the host, the rows move when the step ends
            dispatch.add_channels(x, dim, sheet.live_rows(label.rows), sheet.stamp, keep)

    def _drop(self) -> None:
        """Discard the totals permanently, since they would be wrong if a tensor were missing."""
        self._is_dropped = True
        for sheet, label in self._totals.values():
            sheet.legend.changes += not label.is_dropped
            label.is_dropped = True


skip_dynamo_frames(SiteWriter.record, SiteWriter.warm_up)
