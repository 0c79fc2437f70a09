"""What all hooks hand their tensors to: the schedule, and every device's rows."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.sites import Site
from ..hooks import shards
from ..hooks.axes import ChannelAxes
from ..hooks.listener import Source
from ..hooks.model import Watched
from ..hooks.scaling import LossScale
from ..kernels import dispatch
from ..kernels.binning import Binning
from ..kernels.gate import Unreadable
from ..kernels.streams import streams_of
from ..kernels.torch_private import unobserved
from ..kernels.whole import Call, call_all
from ..notices import first_line, notify
from .batch import Part, RowLabel
from .device import Device
from .pipeline import Pipeline
from .schedule import Schedule
from .shipment import Shipment
from .site import Row, SiteWriter
from .totals import TotalsByMode, TotalsLabel

_TICKS_BETWEEN_TOTALS = 4


class OpenStep(NamedTuple):
    parts: list[Part]
    channels: list[TotalsByMode]
    """One entry for each device."""


class Recorder:
    """It is the hooks' listener. It does not keep the model alive.

    Each change that an interrupt could tear is one `call_all`. The lock is for other threads.
    """

    def __init__(
        self,
        schedule: Schedule,
        pipeline: Pipeline,
        binning: Binning,
        buffer_bytes: int,
        peers: shards.Peers,
        loss_scale: LossScale | None,
        axes: ChannelAxes | None,
    ) -> None:
        self.gate = schedule
        self.loss_scale = loss_scale
        self.lock = threading.RLock()
        self.fired: dict[tuple[Site, str], None] = {}
        """Each site and mode that has a row, in the order in which they got one."""
        self._pipeline, self._binning, self._buffer_bytes = pipeline, binning, buffer_bytes
        self._peers, self._axes = peers, axes
        self._devices: dict[torch.device, Device] = {}
        self._receivers: dict[Source, SiteWriter] = {}
        self._warned: set[Site] = set()
        self._ticks = 0
        self._is_fetch_due = False  # the timer was due, and could not use the devices
        pipeline.on_timer = self._on_timer

    @property
    def device_bytes(self) -> int:
        return sum(device.nbytes for device in self._devices.values())

    def wanted(self) -> bool:
        """A graph must hold the kernels even if it is captured in a step that is skipped, and they
        must have been loaded in a step before it.
        """
        gate = self.gate
        if gate.on or not gate.awake:
            return gate.on
        return not gate.has_recorded or any(d.streams.is_capturing() for d in self._all_devices())

    def receiver(self, source: Source) -> SiteWriter:
        if source not in self._receivers:
            loss_scale = self.loss_scale if source.site.kind == "gradient" else None
            axes = self._axes if source.site.kind == "activation" else None
            writer = SiteWriter(source, self, self._peers, loss_scale, axes)
            self._receivers.setdefault(source, writer)
        return self._receivers[source]

    def skip(self, site: Site, reason: str) -> None:
        if site not in self._warned:
            self._warned.add(site)
            notify(f"skipping the {site.kind} of {site.name!r}: {reason}")

    def follow(self, watched: Watched, modules: Mapping[str, nn.Module]) -> None:
        """Learns what is watched, at the start and whenever the model has changed."""
        self._pipeline.watched = watched
        if self._axes:
            self._axes.learn(modules)

    def device(self, where: torch.device) -> Device:
        with self.lock:
            if where not in self._devices:
                device = self._new_device(where)
                self._commit({device: device.stamping(self.gate.step, self.gate.on)}, [])
                self._devices[where] = device
                self.gate.awake |= device.streams.can_capture
            return self._devices[where]

    def new_row(self, source: Source, replica_group: int | None, device: torch.device) -> Row:
        label = RowLabel(source, shards.rank() if shards.is_running() else None, replica_group)
        with self.lock:
            self.fired[source.site, source.mode] = None
            return Row(self.device(device), *self.device(device).new_row(label))

    def new_totals(self, label: TotalsLabel, device: Device) -> Tensor:
        with self.lock:
            return device.new_totals(label)

    def end_step(self, next_step: int) -> None:
        """Never waits for a device."""
        with self.lock:
            gate = self.gate
            self._renew_batches()
            has_recorded = gate.has_recorded or gate.on
            self._go_to(
                next_step, has_recorded, lambda d: d.ending_step(gate.step) if gate.on else []
            )
            self._renew_batches()
            if self._is_fetch_due:
                self._fetch_for_timer()
            self._pipeline.pass_on()

    def restart_at(self, step: int, rewinding: Call) -> None:
        """Drops the open step and the channel totals, together with the sinks' rollback."""
        with self.lock:
            self._go_to(step, self.gate.has_recorded, Device.clearing, rewinding)

    def send_ended(self, totals_too: bool = True) -> None:
        """Starts the ended steps on their way to the sinks."""
        with self.lock:
            for device in self._all_devices():
                self._send_steps(device)
            if totals_too and self._axes:
                self._pipeline.send_totals(self._ship_totals(open_step=False))

    def open_step(self) -> OpenStep:
        """Waits for the devices."""
        with self.lock:
            rows = [device.ship_open_step(self.gate.step) for device in self._all_devices()]
            totals = self._ship_totals(open_step=True)
        parts = [part for shipment in rows for part in shipment.awaited().unpack()]
        return OpenStep(parts, [shipment.awaited().unpack() for shipment in totals])

    def stop(self) -> None:
        """Switches hooks and kernels off for good. What has ended must have been sent."""
        with self.lock:
            self.gate.stop()
            self._commit({device: device.stamping(0, False) for device in self._all_devices()}, [])
            self._devices, self._receivers = {}, {}

    def forget_parent(self) -> None:
        """In a forked child. Another thread may have held the lock, and CUDA does not survive."""
        self.lock = threading.RLock()
        self._devices = {at: device for at, device in self._devices.items() if at.type == "cpu"}

    def _all_devices(self) -> list[Device]:
        return list(self._devices.values())

    def _new_device(self, where: torch.device) -> Device:
        if streams_of(where).is_capturing():
            raise Unreadable("a CUDA graph is being captured; run one warm-up step first")
        sites = self._pipeline.watched.sites
        channels = None
        if self._axes:  # room for both modes
            names = [site.name for site in sites if site.kind == "activation"]
            channels = 2 * self._axes.expected_total(names) + 4096
            if kernels := dispatch.kernels_of(where):
                kernels.load_channel_kernels()
        # Room for both modes, on a warm-up stream and a capture stream.
        return Device(where, self._binning, 4 * len(sites) + 64, self._buffer_bytes, channels)

    def _go_to(
        self, step: int, has_recorded: bool, work: Callable[[Device], list[Call]], *also: Call
    ) -> None:
        devices, on = self._all_devices(), self.gate.records(step)
        with unobserved():
            calls = {device: work(device) + device.stamping(step, on) for device in devices}
        can_capture = any(device.streams.can_capture for device in devices)
        self._commit(calls, [self.gate.going_to(step, has_recorded, can_capture), *also])

    def _commit(self, on_devices: dict[Device, list[Call]], on_host: list[Call]) -> None:
        busy = [device for device, calls in on_devices.items() if calls]
        for device in busy:
            device.order.begin(between_kernels=True)
        try:
            with unobserved():
                call_all([call for device in busy for call in on_devices[device]] + on_host)
        finally:
            for device in busy:
                device.order.end(between_kernels=True)

    def _renew_batches(self) -> None:
        for device in self._all_devices():
            if device.needs_new_batch:
                self._send_steps(device)
                device.begin_batch()

    def _send_steps(self, device: Device) -> None:
        if shipment := device.ship_ended_steps():
            self._pipeline.send_steps(shipment)

    def _ship_totals(self, open_step: bool) -> list[Shipment[TotalsByMode]]:
        shipments = []
        for device in self._all_devices():
            if device.totals:
                with device.order.in_turn(between_kernels=open_step):
                    shipments.append(device.totals.ship(open_step))
        return shipments

    def _on_timer(self) -> None:
        """Steps then reach the disk even if the training hangs."""
        if not self._pipeline.slow_sinks or not threading.main_thread().is_alive():
            return
        self._is_fetch_due = True
        if self.lock.acquire(blocking=False):  # whoever holds it may be waiting for this thread
            try:
                if all(device.streams.prepare_thread() for device in self._all_devices()):
                    self._fetch_for_timer()
                    self._pipeline.pass_on()
            except Exception as error:
                notify(f"could not fetch the latest steps in the background: {first_line(error)}")
            finally:
                self.lock.release()

    def _fetch_for_timer(self) -> None:
        self._is_fetch_due = False
        self._ticks += 1
        self.send_ended(totals_too=self._ticks % _TICKS_BETWEEN_TOTALS == 0)
