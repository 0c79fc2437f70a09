"""Changes that happen as a whole, wherever an interrupt comes.

Python runs a signal's handler only between its own instructions. So code that changes several
things lists the calls, and one native function makes them all.
"""

from __future__ import annotations

from typing import Any

from ._native import call_all as call_all

Call = tuple[Any, ...]
"""A function that is not written in Python, followed by its arguments."""
