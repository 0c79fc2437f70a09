"""What a monitor keeps at a checkpoint, so that a rollback to it loses and repeats nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from .channels import Totals
from .history import History


class Position(NamedTuple):
    """A moment in a run. Positions are ordered as their moments are."""

    step: int
    """The step that was open."""
    evaluations: int = 0
    """How many checkpoints, up to this one, had found eval records in that step."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Ended steps can be dropped by their number, but these records cannot.

    They begin at the last rollback, or at the start of the job.
    """

    position: Position
    channels: Mapping[str, Totals]
    """The totals so far, by mode."""
    evaluation: History | None
    """The open step's eval records. A resumed job repeats that step, but not an evaluation that
    came before its checkpoint."""
