"""The recording session, which holds all of a monitor's state except the model.

A session owns the native recorder with its rows of statistics, the queue of ended steps, the worker
thread and the sinks. Hooks add to the rows of the *open* step, the one in progress. Ended steps are
copied to the host in batches (*shipments*). The worker thread then gives them to the *sinks*: the
in-memory history, the run on disk, the alerts and the subscribers.

Only the worker thread touches the sinks' contents, so an interrupt cannot corrupt them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..analysis.diagnosis.findings import Thresholds
from ..data.batches import SKIPPED, HistoryBuilder, Watched
from ..data.channels import Increment, add_totals, without_dropped
from ..data.checkpoints import Checkpoint, Position
from ..data.history import History, last_eval_backward
from ..data.kinds import kinds_with
from ..data.sites import Site
from ..data.structure import NOT_RECORDED, ROLLBACKS, SEAMS
from ..exits import Failures, at_exit, at_worker_exit, keep_exit_by_interrupt
from ..hooks import compiled, graphs
from ..hooks.distributed import Peers
from ..hooks.module_hooks import Function, GuardedHook, Handles, ignore
from ..hooks.padding import Padding
from ..hooks.passes import Passes
from ..kernels.copies import Copy, never_freed
from ..kernels.torch_private import run_when_traced
from ..notices import first_line, notify, say
from ..urls import Address
from .alerts import CHECK_EVERY, Alerts, Choice, KeepEvidence, TrainingFault
from .background import Buffered, Worker
from .packing import PackedPasses
from .progress import Evidence, Progress
from .scalars import LossScale, ModelOptimizers, Scalar, checked_scalars, kept
from .sheets import Sheets
from .shipment import PACKED, Shipment, batch_on_host
from .sinks import Memory, Sink, Subscriber

if TYPE_CHECKING:
    from ..storage.folder import Folder
    from .resuming import ResumeSearch, Resumption
    from .run_writer import RunWriter

# Seconds between fetches of ended steps, if there is any sink other than `Memory`. A step must
# reach the run's journal within a second, so that a crash loses little. A step on a device may need
# two periods: one fetch starts its copy to the host, and the next finds that the copy has arrived.
PERIOD = 0.45
_MAX_BACKLOG = 2  # shipments on the host that the worker thread has not delivered yet
_LEAST_BACKLOG_BYTES = 32 << 20
_MAX_ALERT_LAG = 10  # steps that the training may run ahead of alerts that can stop it
_LAG_TIMEOUT = 0.5  # seconds that the training then waits for the alerts
_DETAILED_STEPS = 8  # steps in which all sites are recorded after an alert, under every="auto"

_LATEST = 1 << 62  # the `Position.evaluations` that selects a step's latest checkpoint

_session_numbers = itertools.count()
_sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()


class AttachedHooks:
    """The interface of the hooks on a model, for PyTorch or for another library such as Keras."""

    model: Any
    """The watched model. Its `training` attribute says whether a pass is in train mode."""
    watched: Watched
    handles: dict[object, Any]
    """The handles of all hooks. They do not keep the model alive."""

    def watches(self, site: Site) -> bool:
        return site in self.watched.sites

    def describe(self) -> None:
        """Update the session's description of the model."""

    def take_gradients(self) -> None:
        """Record the weights' gradients now, since they will be gone when the step ends."""

    def end_step(self, step: int, is_repeat: bool) -> None:
        """Record the tensors that are read once per step.

        `is_repeat` means that an earlier call was interrupted. Its records are then replaced.
        """

    def begin_step(self) -> None:
        """Reset the state that belongs to one step."""

    def remove(self) -> None:
        """Clean up after the handles have been removed."""


@dataclasses.dataclass(eq=False)
class _Job:
    """Work for the worker thread to run at most once, after `copies` have reached the host."""

    work: Callable[[], object] | None
    copies: list[Copy] = dataclasses.field(default_factory=list)

    def __call__(self) -> None:
        work, self.work = self.work, None  # after an interrupt it may have been submitted twice
        if work:
            work()


class Session:
    """The state behind one monitor: its rows, its queue of ended steps and its sinks.

    Any method may be interrupted and called again, or be called from a signal handler.
    """

    def __init__(
        self,
        hooks: AttachedHooks,
        sheets: Sheets,
        history_bytes: int,
        loss_scale: LossScale | None,
        only_with_grad: bool,
    ) -> None:
        self.number = next(_session_numbers)
        """The session's index in this process. Matching monitors on all ranks share it."""
        self.sheets, self.loss_scale = sheets, loss_scale
        self.peers = Peers(hooks.model if isinstance(hooks.model, torch.nn.Module) else None)
        self.any_switch = sheets.native.any
        """The switch that is on in each step in which at least one site is recorded."""
        self.passes = passes = Passes(only_with_grad)
        self.padding = Padding(lambda: passes.context(is_recomputing=False).mask)
        self.optimizers = ModelOptimizers(
            self.any_switch, passes, _weakly(self.report), _weakly(self.note_missing)
        )
        self.gradient_scale: Callable[[], torch.Tensor | None] | None = (
            loss_scale.current if loss_scale else None
        )
        """A function that returns the loss scale of the running backward pass."""
        self.packed = PackedPasses()
        self.histories = HistoryBuilder(sheets.binning.bins, sheets.binning.range, hooks.watched)
        self.scalars: dict[str, Scalar] = {}
        """The scalars that the open step has been given so far."""
        self.writers: dict[Any, Any] = {}
        """The `SiteWriter` of each `Source`. `writers.writer_for` creates them on first use."""
        self.alerts: Alerts | None = None
        self.is_stopped = self.has_failed = self.is_compiled = False

        self._hooks, self._native = weakref.ref(hooks), sheets.native
        self._warned: set[Site | str] = set()
        self._interrupted_step: int | None = None  # the step whose end was interrupted, if any
        self._recorded_steps = 0
        self._position = Position(0)  # the position of the last checkpoint or rollback
        self._evaluated = 0  # the open step's count of eval-mode tensor elements at that position
        self._stretch = 0  # how many checkpoints and rollbacks there have been
        self._final: Checkpoint | None = None  # taken just before `close` ended the open step
        # Whether the sinks have received `_final`, and whether `close` has run to its end.
        self._is_final_kept = self._is_finished = False
        self._is_fetch_due = False  # the timer could not fetch, so the next `end_step` does

        self._memory = Memory(history_bytes)
        self._listeners: list[Buffered] = []  # the alerts and the subscribers
        self._backlog_bytes = max(history_bytes // 2, _LEAST_BACKLOG_BYTES)  # for each slow sink
        self.run: RunWriter | None = None
        self._progress: Progress | None = None
        self._search: ResumeSearch | None = None  # while the resumed step is unknown
        self.numbering: tuple[int, int | None] | None = None
        """The id and the offset of provisional step numbers, or None if there were none.

        If a resumed job cannot read its run, it counts steps provisionally from 0. The offset is
        the real number of the first step, or None until that is known. The id is random and goes
        into `state_dict`, so that `load_state_dict` applies the offset only to this job's states.
        """
        self._failures = Failures()
        self._worker = Worker(self._on_timer, PERIOD)

        _sessions[self.number] = self
        graphs.install()
        self._subscriptions = Handles()
        self._subscriptions += [
            graphs.CAPTURE.subscribe(self._during_capture),
            graphs.WARM_UP.subscribe(self._during_warm_up),
            graphs.REPLAY.subscribe(self._during_replay),
            compiled.subscribe(self._before_compiling),
        ]

    @property
    def step(self) -> int:
        return self._native.step

    @property
    def hooks(self) -> AttachedHooks | None:
        return self._hooks()

    @property
    def is_closed(self) -> bool:
        return self._final is not None

    @property
    def awaits_first_record(self) -> bool:
        """True if the session has a run to write to, but has recorded nothing yet."""
        return self.run is not None and self.run.is_pending and not self.has_records()

    def has_records(self) -> bool:
        return self.sheets.has_rows() or (self.has_failed and bool(self.histories.order))

    def follow_progress(self) -> None:
        """Start to collect the optimizers' step counts and a hash of the weights.

        A resumed job finds its first step from this evidence. Call this method before the first
        optimizer step.
        """
        hooks = self._hooks()
        if hooks and isinstance(hooks.model, torch.nn.Module) and not self._progress:
            self._progress = Progress(hooks.model, self.optimizers)
            self._subscriptions.append(self._progress.handles)

    def write_to(self, path: Address | Folder, resumes: bool) -> None:
        """Write all steps to a run. Call this before the first step ends."""
        from .run_writer import RunWriter  # deferred: it imports pyarrow

        self.follow_progress()
        self.run = RunWriter(path, self.histories, self._backlog_bytes, self._drain, resumes)
        at_worker_exit(_close_runs)
        if self.run.folder.is_remote:  # close before Arrow shuts down its clients at exit
            at_exit(_close_runs)
        elif incidents := self.histories.about.get("incidents"):
            # A relative path stays valid if the run and the incidents are moved together.
            relative = os.path.relpath(os.path.realpath(incidents), self.run.folder.address)
            self.describe({"incidents_from_run": relative})

    # Error handling. A failure to record becomes a warning, and never stops the training.

    def hook(self, what: Site | str, eager: Function, traced: Function = ignore) -> GuardedHook:
        """Make a hook whose errors become one warning about `what`."""
        return GuardedHook(functools.partial(self.report, what), eager, traced)

    def report(self, what: Site | str, reason: str | Exception) -> None:
        """Warn that a site or a feature is skipped, once for each.

        A device error stops all recording instead.
        """
        if isinstance(reason, torch.AcceleratorError):
            self._on_device_failure(reason)
        elif what not in self._warned and not self.has_failed:
            self._warned.add(what)
            named = what if isinstance(what, str) else f"the {what.kind} of {what.name!r}"
            notify(f"skipping {named}: {first_line(reason)}")
            if isinstance(what, Site):
                self.note_missing(what.kind, f"at least of {what.name!r}: {first_line(reason)}")

    def note_missing(self, what: str, reason: str) -> None:
        """Note in `history.about` that something is not recorded. The first reason is kept."""
        if what not in (known := self.histories.about.get(NOT_RECORDED, {})):
            self.describe({NOT_RECORDED: {**known, what: reason}})

    def guarded(self, what: Site | str, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action`. If it raises, warn once about `what` and return None.

        Use this for code that runs during training but outside any hook.
        """
        try:
            return action(*arguments)
        except Exception as error:
            return self.report(what, error)

    def retry_without_devices(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action`. If a device has failed, stop using devices and call it again."""
        try:
            return action(*arguments)
        except torch.AcceleratorError as error:
            self._on_device_failure(error)
            return action(*arguments)

    # Steps.

    def describe(self, about: Mapping[str, Any]) -> None:
        """Add entries to `history.about`."""
        self.histories.about = {**self.histories.about, **about}

    def end_step(self, scalars: Mapping[str, Any], next_step: int | None = None) -> None:
        """End the open step and begin the next, without waiting for a device."""
        if (hooks := self._hooks()) is None or self.is_closed:
            return
        given = checked_scalars(scalars)
        self.claim_directory(has_stepped=True, waits=False)
        step = self.step
        if self._progress:
            self.guarded("the information needed to resume", self._note_progress, self._progress)
        is_repeat, self._interrupted_step = self._interrupted_step == step, step
        self.guarded(
            "the tensors that are read at the end of a step", hooks.end_step, step, is_repeat
        )
        next_step = step + 1 if next_step is None else next_step
        self.guarded("the end of a step", self._advance, next_step, given)
        self._begin_step()
        if self.alerts and self.alerts.faults:
            finding = self.alerts.faults.pop()
            self.retry_without_devices(self.flush)
            raise TrainingFault(finding)

    def claim_directory(self, has_stepped: bool = False, waits: bool = True) -> None:
        """Start to write the run. Raise if the run exists and is not being resumed.

        The first call always waits for the store. If a resume cannot read the run at that time,
        steps are kept in memory and later calls retry. They retry in the background, unless `waits`
        is set. `has_stepped` means that the optimizer has already stepped in the open step.
        """
        run = self.run
        if not (run and run.is_pending):
            return
        rank, world_size, _ = run.place  # a process group may be newer than this session
        if self._search:
            found = self._search.next_attempt(waits)
        else:
            self.describe({"ranks": world_size})
            if not run.resumes:
                return run.start(resumes=False)
            found = self._search_for_step(run, has_stepped and self.loss_scale is None)
        if found:
            self.describe({SEAMS: [found.step]} if found.is_seam else {})
            if self._search:
                self._renumber(run, found.step)
            else:
                self.rewind(found.step, None, keeps_open=True)
            if found.sentence and rank == 0:
                say(found.sentence)

    @property
    def is_step_provisional(self) -> bool:
        """True while steps are counted from 0 because the step to resume at is unknown."""
        return self._search is not None

    def resume_by_evidence(self) -> None:
        """Detect the step to resume at from the trainer, optimizers and weights.

        `resume=True` does the same. Use this for a saved state whose real step number is unknown.
        """
        if self.run and self.run.is_pending:
            self.run.resumes = True

    def divide_gradients_by(self, scale: Callable[[], torch.Tensor | None]) -> None:
        """Divide output gradients from now on by the loss scale that `scale` returns."""
        if self.gradient_scale is None:
            self.sheets.forget_open_step(kinds_with(is_loss_scaled=True))
            self.describe({"loss_scaling": True})
        self.gradient_scale = scale
        for writer in list(self.writers.values()):
            writer.follow_scale()

    def take_gradients(self) -> None:
        if hooks := self._hooks():
            self.guarded("the weights' gradients", hooks.take_gradients)

    def start_alerts(self, choice: Choice, limits: Thresholds, keep: KeepEvidence | None) -> None:
        self.alerts = Alerts(choice, limits, self.number, keep, _weakly(self._write_now))
        self._alerts_sink = Buffered(self.alerts, "the alerts", self._backlog_bytes, lambda _: True)
        self._listeners.append(self._alerts_sink)

    def subscribe(self, function: Callable[[History], object]) -> None:
        label = getattr(function, "__qualname__", "a subscriber")
        self._listeners.append(Buffered(Subscriber(function), label, self._backlog_bytes))

    def history(self, mode: str | None) -> History:
        """Return the records of one mode, including the open step. This waits for the devices.

        If `mode` is None, use "train", or "eval" if there are only eval records.
        """
        with self.sheets.lock:
            open_step = self._open_step()
            ended, channels = self._drain(self._memory.contents)
        parts = ended + open_step
        mode = mode or ("eval" if {part.mode for part in parts} == {"eval"} else "train")
        totals = [channels[mode], *(part.channels for part in open_step if part.mode == mode)]
        return dataclasses.replace(
            self.histories.merged([part for part in parts if part.mode == mode], mode),
            channels=without_dropped(add_totals(totals)),
            last_eval_backward=last_eval_backward(parts),
        )

    def flush(self) -> None:
        """Wait until the run, the alerts and all subscribers have the ended steps, or warn."""
        if self._search and not self.is_closed:
            self.claim_directory()
            self._warn_if_provisional("stay in memory")
        if self._buffered_sinks() and not self.is_closed:
            self._drain()
            if self.run:
                self.run.flush()
            for sink in self._listeners:
                sink.flush()

    def checkpoint(self) -> Position:
        """Mark a position that `rewind` can return to.

        This waits for the run to be written, but not for subscribers.
        """
        if self.run and self.run.resumes and not self.is_closed:
            self.claim_directory()
            self._warn_if_provisional("stay in memory")
        with self.sheets.lock:
            checkpoint = self._final or self._current_checkpoint()
            if not self._is_final_kept:
                self._drain(lambda: self._apply_to_sinks(lambda sink: sink.checkpoint(checkpoint)))
                self._is_final_kept = self.is_closed
        if not self.is_closed:
            for sink in self._buffered_sinks():
                sink.hurry()
        if self.run:
            self.run.flush()
        return checkpoint.position

    def rewind(self, step: int, evaluations: int | None, keeps_open: bool = False) -> None:
        """Roll back to the checkpoint at `Position(step, evaluations)`.

        `evaluations` selects one of the checkpoints within the step, and None selects the latest.
        With `keeps_open`, the open step keeps its records and is renumbered to `step`.
        """
        if self.run and self.run.is_pending:
            self.run.start(resumes=True)
        if self._search:  # the provisionally numbered steps do not belong to the run
            self._search = None
            self._drain(lambda: self._memory.rewind(Position(0)))
        self._note_resume(step)
        position = Position(step, _LATEST if evaluations is None else evaluations)
        rollback = _Job(lambda: self._apply_to_sinks(lambda sink: sink.rewind(position)))
        with self.sheets.lock:
            self._drain()
            shorten_journal = self.run.rewind_journal(position) if self.run else ignore
            self._position, self._evaluated = Position(step, evaluations or 0), 0
            with self.sheets.between_kernels():
                self.sheets.make_room()
                if keeps_open:
                    self._native.step = step
                    self._native.outgoing.append(rollback)
                else:
                    self._native.restart(step, rollback)
            self._drain(shorten_journal)
        if self.run:
            self.run.flush()
        if not keeps_open:
            self._begin_step()

    def close(self) -> None:
        """End the open step, write the remaining steps, and stop the worker thread."""
        if self._is_finished:
            return
        if self.run and self.has_records() and not self.run.was_refused:
            try:
                self.claim_directory()
                self._warn_if_provisional("are not saved")
            except OSError as error:
                notify(f"no step was written to the run: {error}")
        self.retry_without_devices(self._end_last_step)
        if self.run:
            self.run.close(self.has_failed or self._failures.is_failing())
        for sink in self._listeners:
            sink.close()
        self._worker.stop()
        if self.run:
            self.run.release()
        self._is_finished = True
        keep_exit_by_interrupt()

    def forget_parent(self) -> None:
        """Continue in memory only, in a forked child. The parent keeps the run and listeners."""
        self.alerts, self._listeners, self._search = None, [], None
        self.sheets.lock = threading.RLock()  # another thread may have held it
        never_freed(self._native.outgoing[:])
        self._native.outgoing.clear()
        self._forget_devices()
        if self.run:
            self.run.release(in_forked_child=True)

    def _search_for_step(self, run: RunWriter, has_stepped: bool) -> Resumption | None:
        """Find the step to resume at. If that fails, number steps provisionally and return None."""
        from .resuming import ResumeSearch  # deferred: it imports pyarrow

        evidence = self._progress and self.guarded(
            "the detection of the step to resume at", self._progress.evidence, has_stepped
        )
        search = ResumeSearch(run.folder, run.place[0], evidence or Evidence(), self.number)
        if (found := search.first_attempt()) is None:
            self._search, self.numbering = search, (secrets.randbits(31), None)
        return found

    def _renumber(self, run: RunWriter, first_step: int) -> None:
        """Give the provisionally numbered steps their real numbers, and write them to the run."""

        def hand_over() -> None:
            if run.sink:
                run.sink.rewind(Position(first_step, _LATEST))
                self._memory.renumber(first_step, self.histories.about, run.sink)
                run.sink.hurry()

        with self.sheets.lock:
            self._drain()
            self._search = None
            self.numbering = self.numbering and (self.numbering[0], first_step)
            self._note_resume(first_step)
            if self._progress:
                self.describe(self._progress.renumber(first_step, self.histories.about))
            run.start(resumes=True, waits=False)
            self._worker.call(hand_over)
            self._position = self._position._replace(step=self._position.step + first_step)
            with self.sheets.between_kernels():
                self.sheets.make_room()
                self._native.step += first_step

    def _note_resume(self, step: int) -> None:
        """Record a rollback to this step in `history.about`, dropping entries for later steps."""
        about = self.histories.about
        rollbacks = [entry for entry in about.get(ROLLBACKS, ()) if entry[0] < step]
        self.describe({ROLLBACKS: [*rollbacks, [step, time.time()]]})
        if SEAMS in about:
            self.describe(
                {SEAMS: [earlier_step for earlier_step in about[SEAMS] if earlier_step <= step]}
            )
        if step:
            earlier = [earlier_step for earlier_step in about["resumed_at"] if earlier_step < step]
            self.describe({"resumed_at": [*earlier, step]})

    def _warn_if_provisional(self, consequence: str) -> None:
        if self._search and self.run:
            notify(
                f"{self.run.folder} still cannot be read, so the steps of this job {consequence}"
            )

    def _advance(self, next_step: int, given: Mapping[str, Scalar]) -> None:
        """Queue the open step with its scalars, and start a copy to the host if one is due."""
        alerts, is_recorded = self.alerts, self.any_switch.on
        scalars = self.guarded("the scalars", self._step_scalars, given) if is_recorded else None
        if alerts and alerts.wants_detail:
            alerts.wants_detail = False
            if self.sheets.intervals.is_automatic:
                self._native.record_all(next_step, next_step + _DETAILED_STEPS)
        is_full = self._end_native_step(next_step, scalars or {})
        if self.loss_scale:
            self.loss_scale.end_step()
        self._recorded_steps += is_recorded
        # The number of recorded steps since the last periodic check of the alerts was due.
        lag = self._recorded_steps % CHECK_EVERY if alerts and is_recorded else None
        if is_full or self._is_fetch_due or lag == 0:
            self._send_ended()
        elif self._native.outgoing:
            self._submit_arrived()
        # Short steps would outrun the alerts, and the job would go on long after its fault.
        if (
            alerts
            and alerts.stops_on
            and lag == _MAX_ALERT_LAG
            and self._recorded_steps > CHECK_EVERY
        ):
            self._worker.call(ignore)
            self._alerts_sink.wait(_LAG_TIMEOUT)

    def _end_native_step(self, next_step: int, scalars: Mapping[Any, Any]) -> bool:
        """End the step in the native recorder. Return whether its buffers should be fetched."""
        with self.sheets.lock:  # otherwise the timer could fetch and recycle the rows
            scalars = {**scalars, PACKED: self.packed} if self.packed.copies else scalars
            step, is_full = self.step, self.sheets.end_step(next_step, scalars)
            # Journal a CPU step now. A step on a device is journaled when its copy has arrived.
            if (journal := self.run and self.run.journal) and not self.sheets.uses_devices:
                for ended in [entry for entry in self._native.ended[-1:] if entry[0] == step]:
                    self.guarded("the journal", journal.add, batch_on_host(ended))
        self.passes.end_step()
        self.padding.traced = None  # an error between two compiled graphs may leave a stale mask
        return is_full

    def _step_scalars(self, given: Mapping[str, Scalar]) -> dict[Any, Scalar]:
        """Collect the open step's scalars from the optimizers, the loss scaler and the user."""
        if self.passes.is_paused():
            return {}
        scalars: dict[Any, Any] = self.optimizers.scalars() | self.scalars | dict(given)
        if self.loss_scale and (skipped := self.loss_scale.was_skipped()) is not None:
            scalars[SKIPPED] = skipped
        for name, value in list(scalars.items()):
            if isinstance(value, torch.Tensor):
                scalars[name] = self.guarded(
                    f"the scalar {name}", kept, value, self.sheets.order_of
                )
        return {name: value for name, value in scalars.items() if value is not None}

    def _begin_step(self) -> None:
        self.scalars, self.packed = {}, PackedPasses()
        self.optimizers.begin_step()
        if hooks := self._hooks():
            hooks.begin_step()

    def _note_progress(self, progress: Progress) -> None:
        if changes := progress.news(self.step, self.histories.about):
            self.describe(changes)

    def _write_now(self) -> None:
        if self.run:
            self.run.hurry()

    def _end_last_step(self) -> None:
        """Take the final checkpoint, end and deliver the open step, and stop recording."""
        with self.sheets.lock:
            self._final = self._final or self._current_checkpoint()
            if self.step == self._final.position.step:
                self._end_native_step(self.step + 1, {})
            self._drain()
            self._stop()

    def _current_checkpoint(self) -> Checkpoint:
        """Return a checkpoint for this moment, including the open step's eval records."""
        step = self.step
        evaluation = next((part for part in self._open_step() if part.mode == "eval"), None)
        if self._position.step != step:
            self._position, self._evaluated = Position(step), 0
        evaluated = 0 if evaluation is None else int(evaluation.table.count.sum())
        if evaluated != self._evaluated:
            later = Position(step, self._position.evaluations + 1)
            self._position, self._evaluated = later, evaluated
        return Checkpoint(self._position, evaluation)

    def _stop(self) -> None:
        """Switch hooks and kernels off permanently. The ended steps must already be sent."""
        self.is_stopped = True
        self.sheets.stop()
        self.writers = {}
        self._subscriptions.remove()
        self.optimizers.remove()

    def _forget_devices(self) -> None:
        """Stop using all state on devices, after a fork or a device error."""
        if self.sheets.forget_devices():
            self.loss_scale = self.gradient_scale = None
            self.packed = PackedPasses()
            if self._progress:
                self._progress.forget_devices()

    def _on_device_failure(self, error: Exception) -> None:
        """Stop recording after a device error.

        Such an error is permanent, so the script will get it too and we need not raise it.
        """
        with self.sheets.lock:
            if not self.has_failed:
                notify(
                    f"a device has failed by step {self.step} ({first_line(error)}), so the "
                    "records end with the steps that had reached the host"
                )
            self.has_failed = True
            self._forget_devices()
            self._stop()

    # The queue, from the recorder to the sinks.

    def _buffered_sinks(self) -> list[Buffered]:
        """Return the sinks that have their own threads.

        The run comes first, so that it receives the steps behind an alert before the alert is
        given.
        """
        return [self.run.sink, *self._listeners] if self.run and self.run.sink else self._listeners

    def _send_ended(self, wait: bool = False) -> None:
        """Start to copy the ended steps to the host. With `wait`, also wait for the copies."""
        with self.sheets.lock:
            self._is_fetch_due = False
            if ended := self._native.ended[:]:
                shipment = Shipment.of(ended, self.sheets.order_of)
                work = functools.partial(self._deliver, shipment, self.sheets.uses_devices)
                job = _Job(work, shipment.copies)
                self._native.hand_over(ended, job)
            self._submit_arrived(wait)

    def _submit_arrived(self, wait: bool = False) -> None:
        """Give the worker thread the jobs whose copies have arrived."""
        outgoing = self._native.outgoing
        with self.sheets.lock:
            for job in outgoing[:]:
                if self.has_failed:
                    job.work = job.work if all(c.is_known_complete for c in job.copies) else None
                elif not all(copy.wait() if wait else copy.has_arrived() for copy in job.copies):
                    return
                if self._worker.backlog >= _MAX_BACKLOG:  # wait, to bound memory use
                    self._worker.call(ignore)
                self._worker.submit(job)
                outgoing[:] = [other for other in outgoing if other is not job]

    def _drain(self, then: Callable[[], Any] = ignore) -> Any:
        """Wait until the sinks have all ended steps, and then call `then` on the worker thread."""
        self._send_ended(wait=True)
        return self._worker.call(then)

    def _open_step(self) -> list[History]:
        """Read the open step and its channel totals, by mode. This waits for the devices."""
        with self.sheets.between_kernels():
            shipment = Shipment.of_open_step(self.step, self.sheets.all())
        for copy in shipment.copies:
            copy.wait()
        histories, increments = self._worker.call(lambda: self.histories.read(shipment.batch(), 0))
        totals = functools.partial(Increment.total, increments)
        return [dataclasses.replace(part, channels=totals(part.mode)) for part in histories]

    def _apply_to_sinks(self, action: Callable[[Sink], None]) -> None:
        """Apply a checkpoint or a rollback to every sink. This runs on the worker thread."""
        self._stretch += 1
        for sink in (self._memory, *self._buffered_sinks()):
            action(sink)

    def _deliver(self, shipment: Shipment, is_from_devices: bool) -> None:
        """Turn a shipment into histories and give them to every sink, on the worker thread."""
        try:
            batch = shipment.batch()
            if is_from_devices and (journal := self.run and self.run.journal):
                self.guarded("the journal", journal.add, batch)
            histories, increments = self.histories.read(batch, self._stretch)
        finally:
            shipment.recycle()
        for sink in (self._memory, *self._buffered_sinks()):
            for history in histories:
                sink.write(history)
            for increment in increments:
                sink.add_channels(increment)
        if self.run:
            self.run.note_delivered(shipment.steps[-1])

    def _on_timer(self) -> None:
        """Fetch the ended steps, so that they reach the sinks even if the training hangs."""
        self._is_fetch_due, lock = bool(self._buffered_sinks()), self.sheets.lock
        # Do not block on the lock, because its holder may be waiting for this thread.
        if self._is_fetch_due and threading.main_thread().is_alive() and lock.acquire(False):
            try:
                if self.sheets.prepare_thread():
                    self.guarded("a background copy of steps to the host", self._send_ended)
            finally:
                lock.release()

    # CUDA graphs and compiled code.

    @contextlib.contextmanager
    def _during_capture(self) -> Iterator[None]:
        """Keep all hooks active while a CUDA graph is captured.

        Later steps replay the graph, so it also needs the kernels of sites that skip this step.
        """
        self.passes.begin_capture()
        self._native.hold_awake(1)
        try:
            yield
        finally:
            self._native.hold_awake(-1)

    @contextlib.contextmanager
    def _during_warm_up(self) -> Iterator[None]:
        with self._during_capture(), self.passes.paused():
            yield

    def _during_replay(self) -> contextlib.AbstractContextManager[None]:
        """Mute the recording kernels of a CUDA graph that is replayed during a pause."""
        is_paused = self.passes.is_paused() or self.passes.context(is_recomputing=False).is_paused
        return self.sheets.muted() if is_paused else contextlib.nullcontext()

    def _before_compiling(self) -> bool:
        """Keep the hooks attached until the step ends, so that Dynamo can trace them.

        Return whether the compiled code needs two variants (see `compiled.subscribe`).
        """
        self._native.keep_hooks(False)
        return self.sheets.intervals.skips_in_graphs


@run_when_traced
def note_traced(number: int, mask_argument: str = "") -> bool:
    """Tell session `number` that Dynamo has traced its hooks.

    The hooks then stay attached permanently, even in steps that are not recorded. `mask_argument`
    names the argument of `forward` in which a padding mask was found, if any.
    """
    if session := _sessions.get(number):
        session.padding.sources.update(filter(None, [mask_argument]))
        session.is_compiled = True
        session.sheets.native.keep_hooks(True)
    return True


@run_when_traced
def report_traced(number: int, what: str, reason: str) -> bool:
    """Call `Session.report` from code that the compiler is tracing."""
    if session := _sessions.get(number):
        session.report(what, reason)
    return True


def open_sessions() -> list[Session]:
    found = (reference() for reference in _sessions.valuerefs())  # another thread may add one
    return [session for session in found if session and not session.is_closed]


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Wrap a bound method so that it does not keep its object alive, and does nothing later."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (reference() or ignore)(*arguments)


def _close_runs() -> None:
    for session in open_sessions():
        if session.run:
            session.close()


def _forget_parents() -> None:
    for session in list(_sessions.values()):
        session.forget_parent()


os.register_at_fork(after_in_child=_forget_parents)
