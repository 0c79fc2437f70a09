"""What cmn_ai's Learner asks of a callback."""

from __future__ import annotations

import inspect
import itertools
import re
import weakref
from typing import Any

_attached: weakref.WeakSet[Callback] = weakref.WeakSet()


class Callback:
    """Runs the method named after each event, and reads unknown attributes from the learner."""

    order = 0
    learner: Any = None
    _name: str | None = None

    @property
    def name(self) -> str:
        """The learner's attribute for this callback.

        A Learner drops a callback whose name it already has, and asks before it makes itself
        known. So while a different callback holds the usual name anywhere, this one gives a name
        of its own, and `set_learner` then settles on the usual one if that learner has it free.
        """
        if self._name is not None:
            return self._name
        usual = self._usual_name()
        holders = (other for other in _attached if getattr(other.learner, usual, None) is other)
        return f"{usual}_{id(self):x}" if any(map(self._differs_from, holders)) else usual

    def set_learner(self, learner: Any) -> None:
        self.learner = learner
        usual = self._usual_name()
        names = itertools.chain([usual], (f"{usual}_{number}" for number in itertools.count(2)))
        # A learner's own __getattr__ may answer to every name, so it is not asked.
        self._name = next(n for n in names if inspect.getattr_static(learner, n, self) is self)
        _attached.add(self)

    def __call__(self, event_nm: str) -> Any:
        method = getattr(self, event_nm, None)
        return None if method is None else method()

    def __getattr__(self, name: str) -> Any:
        if self.learner is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.learner, name)

    @staticmethod
    def camel2snake(name: str) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()

    def _usual_name(self) -> str:
        return self.camel2snake(type(self).__name__.removesuffix("Callback") or "callback")

    def _differs_from(self, other: Any) -> bool:
        return False
