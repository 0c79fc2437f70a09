"""The interface that every framework adapter implements, and the events that adapters emit.

The default implementations describe plain PyTorch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from ..data.regions import Region
from ..hooks.patches import Event
from ..kernels.torch_private import skip_dynamo_frames
from ..notices import first_line, notify

IN_USE = Event()
"""Emitted with an adapter whenever its framework is about to work on its model."""
BACKWARD = Event()
"""Emitted with `BackwardPasses`. Subscribers return a context manager that wraps the passes."""
STEPPING = Event()
"""Emitted with a `Step`. Subscribers return a context manager that wraps that optimizer step."""

NOTHING = slice(0, 0)
"""The `Slice.span` of a parameter of which this rank has no elements to read."""

_Framework = TypeVar("_Framework", bound="Framework")
_adapters_by_owner: weakref.WeakKeyDictionary[Any, dict[type, Any]] = weakref.WeakKeyDictionary()


class Slice(NamedTuple):
    """The elements of a parameter that this rank holds."""

    holder: Tensor
    """The tensor that the optimizer steps. Its gradient and its state have the same layout."""
    region: Region | None = None
    """The position within the whole parameter, or None if no framework manages the parameter."""
    span: slice | None = None
    """The range of elements within the flattened `holder`, or None for the whole tensor."""

    def of(self, x: Tensor | None) -> Tensor | None:
        """Return a view of this slice's elements in `x`, or None if they cannot be read.

        `x` is the holder, its gradient or a tensor of its optimizer state.
        """
        if self.span is None or x is None:
            return x
        is_readable = self.span.start < self.span.stop <= x.numel() == self.holder.numel()
        return x.detach().view(-1)[self.span] if is_readable else None


Slices = dict[int | tuple[int, str], Slice | None]
"""Slices by `id(parameter)` or by `place_of`. A value of None hides a duplicate parameter."""


def place_of(module: nn.Module, attribute: str) -> tuple[int, str]:
    """Return a key for a module's parameter that stays valid if the parameter is replaced."""
    return identity(module), attribute


def identity(module: nn.Module) -> int:
    """Return an id that is the same for a module and for its twin.

    `layerscope run` watches a twin, which is a second object with the same `__dict__`.
    """
    return id(vars(module))


@dataclasses.dataclass
class BackwardPasses:
    """Backward passes that a framework runs itself."""

    root: Tensor | None = None
    """The tensor from which the passes start, if there is only one."""
    losses: list[Tensor | None] = dataclasses.field(default_factory=list)
    """The unscaled share of the step's loss for each pass, or None before the last pipeline stage.
    The list may be filled in while the passes run."""
    trained: Framework | None = None
    """The adapter whose parameters get the gradients. It is needed only if there is no `root`."""


@dataclasses.dataclass
class Step:
    """A report of one optimizer step, which the framework's adapter fills in after the step."""

    framework: Framework
    number: int | None = None
    """How many steps the framework had counted before this one, if it counts them."""
    is_skipped: bool = False
    norm: Tensor | float | None = None
    """The norm of all unscaled gradients, before clipping."""


class Framework:
    """The base class of all adapters.

    An adapter describes one engine, optimizer, schedule or wrapper, called its owner. It keeps
    neither the owner nor the model alive.
    """

    name = "torch"
    reports_steps = False
    """Whether steps are announced through STEPPING. If not, torch's optimizer hooks are used."""
    hides_gradients = False
    """Whether gradients are moved out of `parameter.grad`, so their clearing cannot be seen."""
    is_sharded = False
    """Whether a rank may hold no element of a parameter."""
    stage_count = 1
    tensor_parallel_ranks: frozenset[int] = frozenset()
    loss_scale: Tensor | None = None
    """The factor by which the gradients of the next backward passes are multiplied."""
    loss_problem: str | None = None
    """The reason, if any, why the roots of the backward passes do not sum to the step's loss."""
    is_understood = True
    """False once a query has failed, which suggests an unsupported version of the framework."""
    revision = 0
    """A counter that increases when a query's result changes, so monitors rescan the model."""

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self.not_recorded: dict[str, str] = {}
        """A map from each thing that cannot be recorded to the reason."""

    @classmethod
    def of(cls: type[_Framework], owner: Any) -> _Framework:
        """Return the adapter for this owner, creating it on first use."""
        known = _adapters_by_owner.setdefault(owner, {})
        if cls not in known:
            known[cls] = cls(owner)
        return known[cls]

    @property
    def owner(self) -> Any:
        """The framework's own object, or None once that has been freed."""
        return self._owner()

    def parameters(self) -> Collection[Tensor]:
        """Return the parameters of the model that the framework trains."""
        return list(self.owner.parameters())

    def optimizers(self) -> list[Optimizer]:
        """Return the torch optimizers that the framework steps."""
        return []

    def slices(self) -> Slices:
        """Return the current location of this rank's shard of each parameter."""
        return {}

    def spoils_gradients(self) -> bool:
        """Return whether the optimizer that is about to step holds incorrect gradients."""
        return False

    def gradient_divisor(self, optimizer: Optimizer) -> Tensor | None:
        """Return the number by which the optimizer will divide its gradients in the next step."""
        return None

    def unscaled(self, loss: Tensor) -> Tensor:
        """Convert the root of a backward pass that the script ran to its share of the step loss."""
        return loss if self.loss_scale is None else loss / self.loss_scale.reshape(())

    def stages(self) -> Mapping[int, nn.Module]:
        """Return this rank's pipeline stages, by their index."""
        return {}

    def names_in_stage(self, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
        """Return a stage's modules under the names that they have in the whole model."""
        return modules

    def names_on_other_ranks(self) -> Collection[str] | None:
        """Return the names that other ranks' stages use, or None if they are unknown."""
        return ()

    def refusing_hooks(self) -> Collection[nn.Module]:
        """Return the modules that must not have hooks. This also applies to their submodules."""
        return ()

    def refresh(self) -> None:
        """Update the attributes that may have changed since the framework was last used."""

    def announce(self) -> None:
        """Refresh this adapter, and tell the subscribers of `IN_USE` about it."""
        self.attempt(self.refresh)
        for subscriber in IN_USE.methods():
            subscriber(self)

    def attempt(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of this adapter's methods, and return None if it fails.

        The first failure gives a warning and disables the adapter, so later calls return None. They
        also return None once the owner has been freed.
        """
        try:
            return query(*arguments) if self.is_understood and self.owner is not None else None
        except Exception as error:
            self.give_up()
            notify(
                f"{self.loss_problem} ({first_line(error)}), so only the forward pass is recorded"
            )
            return None

    def give_up(self) -> None:
        """Disable this adapter, and note that gradients and parameters are not recorded."""
        self.is_understood, self.revision = False, self.revision + 1
        self.loss_problem = reason = f"this version of {self.name} is not understood by layerscope"
        self.not_recorded = dict.fromkeys(("gradient", "parameters"), reason)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[Step]:
        """Wrap an optimizer step in the `STEPPING` event. Yield the `Step` to fill in."""
        self.announce()
        with STEPPING.entered(step := Step(self)):
            yield step
            self.attempt(self.refresh)


skip_dynamo_frames(Framework.announce, Framework.of.__func__)  # type: ignore[attr-defined]
