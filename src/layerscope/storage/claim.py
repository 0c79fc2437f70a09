"""Keeps two monitors from writing one rank of one run, which would add their counts up."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path
from typing import IO

from ..data.summary import Summary, require_same_edges
from ..files import local_path
from . import parquet


def prepared_path(path: str | os.PathLike[str]) -> Path:
    folder = local_path(path).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write a run to {folder}")
    return folder.resolve()


class Claim:
    """A lock on a file, which the system lifts if the process dies.

    Where the file cannot be made or locked, the run goes on without: its writer tells of a disk
    that fails.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank
        self._path = folder / f".rank{rank:05d}.lock"
        self._file: IO[bytes] | None = None
        self._is_held = False

    def take(self) -> None:
        """Raises FileExistsError if another monitor holds it. It may be called again."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = self._file or self._path.open("ab")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._is_held = True
        except BlockingIOError:
            raise FileExistsError(
                f"another monitor is writing rank {self.rank} of the run in {self.folder}. Give "
                "each its own path, or close the other one first"
            ) from None
        except OSError:
            pass

    def require_no_run(self) -> None:
        if any(rank == self.rank for rank, _ in self._files()):
            raise FileExistsError(
                f"{self.folder} already holds a run. Give a new path, or continue that run: call "
                "monitor.load_state_dict(state) before the first step"
            )

    def require_edges(self, like: Summary) -> None:
        for _, file in self._files():
            with contextlib.suppress(*parquet.DAMAGE):
                return require_same_edges(parquet.read_outline(file).table, like)

    def release(self, in_forked_child: bool = False) -> None:
        """A child shares its parent's lock, and must only let go of its own copy."""
        if self._file is not None and not self._file.closed:
            if self._is_held and not in_forked_child:
                with contextlib.suppress(OSError):
                    self._path.unlink()
            self._file.close()
        self._file, self._is_held = None, False

    def _files(self) -> list[tuple[int, Path]]:
        try:
            return [(rank, file) for rank, _, file in parquet.run_files(self.folder)]
        except OSError:
            return []
