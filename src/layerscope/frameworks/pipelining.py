"""The adapter for the schedules of `torch.distributed.pipelining`."""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .. import launcher
from ..hooks import distributed, patches
from ..kernels.torch_private import unobserved
from .base import BACKWARD, BackwardPasses, Framework
from .stages import names_in

_schedule_numbers = itertools.count()
_pipelines_by_first_stage: weakref.WeakKeyDictionary[Any, Pipeline] = weakref.WeakKeyDictionary()


class Pipeline(Framework):
    """The adapter for a pipeline schedule, which reports this rank's stages and their losses.

    Stages may use the same names for different layers. So each rank puts its names into the process
    group's store before its first pass. By the time a rank's first input arrives, all earlier ranks
    have stored their names, so the rank can read them without waiting.
    """

    name = "torch pipelining"

    def __init__(self, schedule: Any) -> None:
        super().__init__(schedule)
        self.passes: BackwardPasses | None = None
        """The backward passes of the running `schedule.step()` call, or None outside one."""
        self._number = next(
            _schedule_numbers
        )  # all ranks first use their schedules in the same order
        self._names_before: Collection[str] | None = ()

    def refresh(self) -> None:
        if not self.revision:
            self.revision, self.stage_count = 1, self._stages()[0].num_stages
            names = [name for module in self.stages().values() for name in names_in(module)]
            distributed.agreed(self._key("names", min(self.stages())), json.dumps(names))
            _pipelines_by_first_stage[min(self._stages(), key=lambda stage: stage.stage_index)] = (
                self
            )

    def read_names_before(self) -> None:
        """Read the names that earlier stages use.

        All replicas of a stage adopt the result of the first replica, so that they agree.
        """
        first = min(self.stages())
        stored = [distributed.proposed(self._key("names", stage)) for stage in range(first)]
        names = [n for text in stored for n in json.loads(text or "")] if all(stored) else None
        agreed = distributed.agreed(self._key("before", first), json.dumps(names))
        self._names_before, self.revision = json.loads(agreed), self.revision + 1

    def parameters(self) -> Collection[Tensor]:
        return [p for module in self.stages().values() for p in module.parameters()]

    def stages(self) -> Mapping[int, nn.Module]:
        return {stage.stage_index: stage.submod for stage in self._stages()}

    def names_on_other_ranks(self) -> Collection[str] | None:
        return self._names_before

    def begin_step(self) -> BackwardPasses:
        """Return a `BackwardPasses` with an empty loss entry for each micro-batch."""
        count = self.owner._n_microbatches if self.owner._has_backward else 0
        return BackwardPasses(losses=[None] * count, trained=self)

    def read_losses(self, passes: BackwardPasses) -> None:
        """Copy the micro-batch losses, dividing them as the schedule divides the gradients."""
        shares = len(passes.losses) if self.owner.scale_grads else 1
        if passes.losses and self.owner._internal_losses:
            with unobserved():
                passes.losses = [
                    loss.detach().float() / shares for loss in self.owner._internal_losses
                ]

    def _stages(self) -> list[Any]:
        return getattr(self.owner, "_stages", None) or [self.owner._stage]

    def _key(self, what: str, stage: int) -> str:
        return f"pipeline/{launcher.restarts()}/{self._number}/{what}/{stage}"


def found(model: nn.Module, optimizers: Sequence[Any]) -> Iterator[Framework]:
    """Yield nothing, because a schedule is discovered only when it runs."""
    return iter(())


def install() -> None:
    """Patch the schedules and stages, so that they report their passes and losses."""
    patches.wrap("pipeline schedules", _step, _step, _before_losses_are_cleared)
    patches.wrap("pipeline stages", _forward)


def _step(step: Any, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    (pipeline := Pipeline.of(schedule)).announce()
    pipeline.passes = pipeline.attempt(pipeline.begin_step) or BackwardPasses(losses=[None])
    try:
        with BACKWARD.entered(pipeline.passes):
            return step(schedule, *args, **kwargs)
    finally:
        pipeline.passes = None


def _before_losses_are_cleared(clear: Any, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    if BACKWARD.subscribers and (passes := (pipeline := Pipeline.of(schedule)).passes):
        pipeline.attempt(pipeline.read_losses, passes)
    return clear(schedule, *args, **kwargs)


def _forward(forward: Any, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    if pipeline := _pipelines_by_first_stage.pop(stage, None):
        pipeline.attempt(pipeline.read_names_before)
        pipeline.announce()
    return forward(stage, *args, **kwargs)
