"""`load`: a run directory as one History, file by file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..data.history import (
    History,
    Steps,
    check_mode,
    in_steps,
    last_eval_backward,
    whole_number,
)
from ..data.merging import merge, merged_outline
from ..data.ranks import RankMerger
from ..data.sites import Names, Site, chosen_sites, suggestion
from ..data.structure import UNKNOWN, joined
from ..data.table import Table
from ..files import local_path
from ..memory import memory_limit
from ..notices import report_damage
from . import channel_files, parquet

_AUTO_BYTES = 1 << 30
_MOST_RANKS, _RANK_ENTRIES = 64, 128

Progress = Callable[[list[Path]], Iterable[Path]]


def load(
    path: str | os.PathLike[str],
    *,
    rank: int | None = None,
    mode: str | None = None,
    name: Names = "*",
    kind: Names | None = None,
    steps: Steps = None,
    window: int | Literal["auto"] = 1,
    progress: Progress = iter,
) -> History:
    """Reads a run, finished or not. It holds only the result and one file in memory.

    Args:
        rank: One rank's own records. By default all ranks are merged.
        mode: "train" or "eval". By default train, unless only eval has records.
        name: A site's name, a glob, or a list of those.
        kind: A kind, or a list of kinds.
        steps: A range, a slice or (start, stop).
        window: How many steps merge into one entry; "auto" for as few as fit in 1 GiB.
        progress: Wraps the list of files as they are read, as `tqdm` does.

    >>> run = getfixture("run_directory")
    >>> load(run, kind="gradient", steps=(2, 6), window=2).steps
    array([2, 4])
    """
    check_mode(mode)
    path = local_path(path)
    outlines = _outlines(path, rank)
    mode = mode or ("train" if any(o.mode == "train" for o in outlines.values()) else "eval")
    first = next(iter(outlines.values()))
    everything = dict.fromkeys(site for outline in outlines.values() for site in outline.watched)
    wanted = set(chosen_sites(everything, name, kind))
    if not wanted:
        hint = suggestion(
            " ".join([name] if isinstance(name, str) else name), (site.name for site in everything)
        )
        raise ValueError(
            f"no site in {path} has the name {name!r} and the kind {kind or 'any'}; its kinds "
            f"are {', '.join(dict.fromkeys(site.kind for site in everything))}; {hint}"
        )

    stray = last_eval_backward(
        _narrowed(o, wanted, steps) for o in outlines.values() if o.mode == "eval"
    )
    outlines = {file: _narrowed(o, wanted, steps) for file, o in outlines.items() if o.mode == mode}
    nothing = dataclasses.replace(
        _narrowed(first, set(), (0, 0)),
        mode=mode,
        watched=tuple(filter(wanted.__contains__, everything)),
    )
    parts = [nothing, *outlines.values()]
    merger = RankMerger(parts, _fitting_window(parts, window))

    # In the order of steps, so that what is remembered about replicas can be forgotten again.
    files = sorted(
        (f for f, o in outlines.items() if (o or o.scalar_sums) and len(o.steps)),
        key=lambda f: outlines[f].steps[0],
    )
    for file in progress(files):
        try:
            part = parquet.read(file)
        except parquet.DAMAGE as error:
            report_damage(file, error)
            continue
        planned = outlines[file]  # a live run's newest file may have grown since
        part = part.take(
            np.isin(part.steps, planned.steps), np.array([site in planned for site in part], bool)
        )
        merger.forget_before(int(planned.steps[0]))
        merger.add_file(part, parquet.rank_of(file))
    channels = channel_files.read_run(path, rank, mode)
    kept = {site: totals for site, totals in channels.items() if site in wanted}
    return dataclasses.replace(
        merger.result().pruned(),
        channels=kept,
        last_eval_backward=stray,
        about=first.about,
        structure=first.structure,
    )


def load_in_detail(path: Path, steps: slice, whole: History, **choice: Any) -> History:
    """`whole`, in which those steps are read again if it has merged them into windows."""
    start, stop = steps.start or 0, np.inf if steps.stop is None else steps.stop
    touched = (whole.last_steps >= start) & (whole.steps < stop)
    if touched.all() or (whole.steps == whole.last_steps)[touched].all():
        return whole
    span = int(whole.steps[touched][0]), int(whole.last_steps[touched][-1]) + 1
    choice["mode"] = whole.mode
    detail = load(path, steps=span, window="auto", **choice)
    both = merge([whole.take(~touched), detail])
    return dataclasses.replace(both, channels=whole.channels, drift=whole.drift)


def by_rank(path: Path, whole: History, **choice: Any) -> Iterator[tuple[int, History]]:
    """Each rank's own records, one at a time, or those of an even sample of many ranks."""
    ranks = ranks_in(path) if choice.get("rank") is None else []
    window = max(int(whole.last_steps[-1] - whole.steps[0]) // _RANK_ENTRIES, 0) + 1
    for rank in ranks[:: -(-len(ranks) // _MOST_RANKS)] if len(ranks) > 1 else ():
        with contextlib.suppress(ValueError):  # a pipeline's stage may have none of those sites
            choice.update(rank=rank, mode=whole.mode)
            yield rank, load(path, window=window, **choice)


def ranks_in(path: Path) -> list[int]:
    return sorted({rank for rank, _, _ in parquet.run_files(path)})


def last_step(path: Path, rank: int | None) -> int:
    return max(int(part.last_steps[-1]) for part in _outlines(path, rank).values())


def facts(path: Path) -> dict[str, object]:
    """What a run holds, from the files' footers alone."""
    outlines = _outlines(path, None)
    parts, first = outlines.values(), next(iter(outlines.values()))
    sites = {site for part in parts for site in part}
    return {
        "format": max(map(parquet.version_of, (next(iter(outlines)), *list(outlines)[-1:]))),
        "files": len(outlines),
        "bytes": sum(file.stat().st_size for file in outlines),
        "ranks": len(ranks_in(path)),
        "modes": sorted({part.mode for part in parts}),
        "steps": f"{min(p.steps[0] for p in parts)} to {max(p.last_steps[-1] for p in parts)}",
        "sites": len(sites),
        "kinds": sorted({site.kind for site in sites}),
        "bins": f"{first.table.bins} over {first.table.bins_range}",
        "scalars": list(dict.fromkeys(name for part in parts for name in part.scalar_sums)),
        **{key: one for key, one in first.about.items() if key != "ranks"},
    }


def _outlines(folder: Path, rank: int | None) -> dict[Path, History]:
    """The first of them describes the whole run."""
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist; expected the path given to watch()")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected the directory given to watch()")
    files = parquet.run_files(folder)
    if not files:
        raise FileNotFoundError(
            f"{folder} holds no layerscope run; a new run's first file appears within half a "
            "minute of its first step, or at monitor.flush()"
        )
    ranks = ranks_in(folder)
    if rank is not None and rank not in ranks:
        raise ValueError(
            f"{folder} has no rank {rank!r}; its ranks go from {ranks[0]} to {ranks[-1]}"
        )
    outlines: dict[Path, History] = {}
    shared: dict[object, History] = {}  # thousands of files list the same sites: keep one copy
    about: Mapping[str, Any] = {}
    structure, described_rank = UNKNOWN, None
    for own_rank, _, file in (entry for entry in files if rank in (None, entry[0])):
        try:
            outline = parquet.read_outline(file)
        except parquet.DAMAGE as error:
            report_damage(file, error)
            continue
        like = shared.setdefault((outline.sites, outline.watched), outline)
        outlines[file] = dataclasses.replace(
            outline,
            sites=like.sites,
            watched=like.watched,
            module_types=like.module_types,
            replica_groups={},
            about={},
            structure=UNKNOWN,
        )
        if outline.about and described_rank in (None, own_rank):
            about, described_rank = _continued(about, outline.about), own_rank
        structure = joined([structure, outline.structure])
    if not outlines:
        raise ValueError(f"every file of the run in {folder} is damaged")
    file = next(iter(outlines))
    outlines[file] = dataclasses.replace(outlines[file], about=about, structure=structure)
    return outlines


def _continued(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Mapping[str, Any]:
    """A resumed run keeps its first start, its earlier resumes and its notes."""
    if not earlier:
        return later
    return {
        **later,
        "started": earlier["started"],
        "random_state": earlier["random_state"],
        "resumed_at": sorted({*earlier["resumed_at"], *later["resumed_at"]}),
        "notes": earlier["notes"] if later["notes"] is None else later["notes"],
    }


def _narrowed(outline: History, sites: set[Site], steps: Steps) -> History:
    if not sites.issuperset(outline.sites):
        outline = outline.take(sites=np.array([site in sites for site in outline], bool))
    if steps is not None:
        outline = outline.take(in_steps(outline.steps, steps))
    return dataclasses.replace(outline, watched=())


def _fitting_window(parts: list[History], window: int | str) -> int:
    @functools.cache
    def table(width: int) -> Table:
        return merged_outline(parts, width).table

    def size(width: int) -> int:
        return table(width).nbytes

    fitting = next(
        w
        for w in (2**k for k in itertools.count())
        if size(w) <= _AUTO_BYTES or table(w).shape[0] == 1
    )
    if window == "auto":
        return fitting
    window = whole_number("window", window)
    if size(window) > 0.75 * memory_limit():
        raise MemoryError(
            f"this run would take {size(window) / 2**30:.0f} GiB of memory; choose sites or steps, "
            f"or pass window={fitting}"
        )
    return window
