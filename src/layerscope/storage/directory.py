"""One rank's files in a run directory."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from ..channels import Channels
from ..history import History
from ..merging import merge
from ..notices import first_line, warn
from ..sites import Site
from ..summary import Summary, require_same_edges
from . import channel_files, parquet

_FULL_FILE = 1 << 15  # sites times steps


class RunDirectory:
    """The newest file is rewritten as it grows, so that a slow run leaves few files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"cannot write a run to {self.path}")
        self._rank = self._next_number = 0
        self._token = secrets.token_hex(3)
        self._growing: dict[str, tuple[Path, History]] = {}

    def start(self, rank: int) -> None:
        self._rank = rank
        if any(found == rank for found, _, _ in parquet.run_files(self.path)):
            raise FileExistsError(
                f"{self.path} already holds a run. Give a new path, or continue that run: call "
                "monitor.load_state_dict(state) before the first step"
            )

    def resume(self, step: int, rank: int, world_size: int, like: Summary) -> None:
        """Sets aside the steps from `step` on, which the job is about to repeat.

        Rank 0 does so too for ranks that the job no longer has.
        """
        self._rank, self._growing = rank, {}
        ranks = {found for found, _, _ in parquet.run_files(self.path)}
        for own in (r for r in ranks if r == rank or (rank == 0 and r >= world_size)):
            channel_files.set_back(self.path, own, step)
        for found, number, file in parquet.run_files(self.path):
            if found != rank and not (rank == 0 and found >= world_size):
                continue
            self._next_number = max(self._next_number, number + 1)
            try:
                outline = parquet.read_outline(file)
                require_same_edges(outline._table, like)
                if outline.steps[-1] >= step:
                    self._set_aside(file, step, found)
            except parquet.DAMAGE as error:
                warn(f"leaving {file} as it is, since it is damaged: {first_line(error)}")

    def append(self, history: History) -> None:
        """If it raises, nothing of `history` was written."""
        if history.mode in self._growing:
            file, before = self._growing[history.mode]
            history = merge([before, history])
        else:
            file = self.path / parquet.file_name(self._rank, self._next_number, self._token)
            self._next_number += 1
        parquet.write(file, history, self._rank)
        self._growing[history.mode] = file, history
        if len(history.steps) * len(history) >= _FULL_FILE:
            del self._growing[history.mode]

    def write_channels(self, mode: str, channels: Mapping[Site, Channels]) -> None:
        channel_files.write(self.path, self._rank, self._token, mode, channels)

    def seal(self) -> None:
        """Later steps go to new files."""
        self._growing = {}

    def _set_aside(self, file: Path, step: int, rank: int) -> None:
        history = parquet.read(file)
        aside = self.path / "_superseded"
        aside.mkdir(exist_ok=True)
        # With this suffix, a recursive glob for Parquet files does not count these steps again.
        parquet.write(
            aside / f"{file.stem}-from{step}.pq", history.select(steps=(step, None)), rank
        )
        if history.steps[0] < step:
            parquet.write(file, history.select(steps=(0, step)), rank)
        else:
            file.unlink()
