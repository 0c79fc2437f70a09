"""A run's channel totals: one file for each rank, mode and start of the job, kept current."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..channels import FIELDS, Channels, merge_ranks
from ..notices import report_damage
from ..sites import Site
from . import parquet

_FOLDER = "_channels"


def write(run: Path, rank: int, token: str, mode: str, channels: Mapping[Site, Channels]) -> None:
    (run / _FOLDER).mkdir(exist_ok=True)
    parts = channels.values()
    table = pa.table(
        {
            "name": np.repeat([site.name for site in channels], [len(part) for part in parts]),
            "channel": np.concatenate([np.arange(len(part)) for part in parts]),
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in FIELDS},
        }
    )
    sites = [
        [site.name, len(part), part._peer_group, part._is_split] for site, part in channels.items()
    ]
    parquet.write_table(
        run / _FOLDER / f"rank{rank:05d}-{mode}-{token}.pq", table, {"sites": sites}
    )


def set_back(run: Path, rank: int, step: int) -> None:
    """For a job that repeats the steps from `step` on: they must not vouch for a channel's life."""
    for path in (run / _FOLDER).glob(f"rank{rank:05d}-*.pq"):
        with contextlib.suppress(*parquet.DAMAGE):  # `load` tells of it
            file, description = parquet.open_file(path)
            with file:
                table = file.read()
            earlier = pa.array(np.minimum(table["last_active"].to_numpy(), step - 1))
            position = table.schema.get_field_index("last_active")
            parquet.write_table(
                path, table.set_column(position, "last_active", earlier), description
            )


def read_run(run: Path, rank: int | None, mode: str) -> dict[Site, Channels]:
    files = sorted(
        (run / _FOLDER).glob(f"rank{'*' if rank is None else f'{rank:05d}'}-{mode}-*.pq")
    )
    by_rank = itertools.groupby(files, lambda file: file.name.partition("-")[0])
    return merge_ranks(_read_rank(own) for _, own in by_rank)


def _read_rank(files: Iterable[Path]) -> dict[Site, Channels]:
    found: dict[Site, Channels] = {}
    for path in files:
        try:
            file, description = parquet.open_file(path)
            with file:
                table = file.read(FIELDS)
        except parquet.DAMAGE as error:
            report_damage(path, error)
            continue
        columns, start = [table[name].to_numpy() for name in FIELDS], 0
        for name, width, group, is_split in description["sites"]:
            site = Site(name, "activation")
            part = Channels(*(column[start : start + width] for column in columns), group, is_split)  # type: ignore[call-arg]
            found[site] = found[site] + part if len(found.get(site, ())) == width > 0 else part
            start += width
    return found
