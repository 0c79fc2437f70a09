"""Notices an earlier monitor that still watches the same layers, and that nobody steps.

That happens when a notebook's cell runs again while something still holds the old monitor.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection

from ..data.sites import Site
from ..notices import notify

_PATIENCE = 2  # steps, since two monitors that are both in use may be stepped in either order

_by_model: weakref.WeakKeyDictionary[object, weakref.WeakSet[Watcher]] = weakref.WeakKeyDictionary()


class Watcher:
    """One open monitor's entry among those of its model."""

    def __init__(self, model: object, sites: Collection[Site]) -> None:
        self.sites, self.steps = sites, 0
        others = _by_model.setdefault(model, weakref.WeakSet())
        self._earlier = weakref.WeakKeyDictionary(
            {one: one.steps for one in others if set(one.sites) & set(sites)}
        )
        others.add(self)

    def count_step(self) -> None:
        self.steps += 1
        if self.steps == _PATIENCE and any(one.steps == at for one, at in self._earlier.items()):
            notify(
                "an earlier monitor still watches this model and is not being stepped. That "
                "doubles the cost, and all passes add up in its open step; call its close()"
            )
