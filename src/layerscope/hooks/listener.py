"""What hooks ask of whoever takes their tensors."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from ..data.sites import Site


class Source(NamedTuple):
    """A site, with all that its hook knows about the tensors that it hands over."""

    site: Site
    mode: str
    is_shard: bool = False
    """They are this rank's part of a DTensor, which a compiled graph has already taken apart."""
    may_be_made_up: bool = False
    """They are gradients from a compiled graph, which gives zeros for an output that is unused."""


class Receiver(Protocol):
    """Takes the tensors of one source. No method raises."""

    def record(self, x: Tensor | None) -> None:
        """It serves as a tensor hook too."""

    def record_scaled(self, x: Tensor, loss_scale: Tensor | None) -> None: ...

    def forget_open_step(self) -> None: ...


class Gate(Protocol):
    """Plain attributes, since hooks read them on every call."""

    on: bool
    """Whether this step is recorded."""
    awake: bool
    """False if hooks can return at once."""


class Listener(Protocol):
    @property
    def gate(self) -> Gate: ...

    def wanted(self) -> bool:
        """Whether to hand tensors over now. It can be true in a step that is not recorded."""

    def receiver(self, source: Source) -> Receiver: ...

    def skip(self, site: Site, reason: str) -> None:
        """Warns, once for each site."""


class HasMode(Protocol):
    """The watched model, or whatever else says whether a pass is in train mode."""

    training: bool


def mode_name(training: bool) -> str:
    return "train" if training else "eval"
