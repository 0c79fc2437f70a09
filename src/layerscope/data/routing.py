"""How tokens are counted by expert in an ordinary row.

A token for expert e is recorded as a power of two that falls into slot e of the magnitudes. So one
tensor counts 64 experts exactly, and the counts merge like any others.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from .sites import Site

_PART = re.compile(r"(.*)\[(\d+):(\d+)\]", re.DOTALL)


def path_of(first: int, stop: int) -> str:
    """What a router's name gains, for the site of these experts."""
    return f"[{first}:{stop}]"


def parts_by_router(sites: Iterable[Site]) -> dict[str, dict[Site, range]]:
    """Each router's sites, with the experts that each counts."""
    found: dict[str, dict[Site, range]] = {}
    for site in sites:
        if site.kind == "routing" and (match := _PART.fullmatch(site.name)):
            found.setdefault(match[1], {})[site] = range(int(match[2]), int(match[3]))
    return found
