"""Paths as people type them, and files of which no reader or crash ever meets half."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path


def local_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. An address such as s3://bucket raises, also once Path has cut its //."""
    if scheme := re.match(r"([A-Za-z][\w+.-]+):/", os.fspath(path)):
        raise ValueError(
            f"{os.fspath(path)!r} is an address in {scheme[1]}, but layerscope works with local "
            "paths only; give a local or mounted directory, and copy it there yourself"
        )
    return Path(os.path.expanduser(path))


def write_atomically(path: Path, write: Callable[[Path], object], durable: bool = True) -> None:
    # pandas and DuckDB's globs pass over this name. Each of several writers gets its own.
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        write(draft)
        if durable:
            _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
