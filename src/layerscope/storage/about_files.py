"""What a run was, and its model's structure: one JSON file for each rank."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.structure import UNKNOWN, Structure, joined
from ..files import write_atomically
from ..notices import report_damage
from .parquet import DAMAGE, VERSION

FOLDER = "_about"


def file_name(rank: int) -> str:
    return f"rank{rank:05d}.json"


def write(path: Path, about: Mapping[str, Any], structure: Structure) -> None:
    """A resumed run keeps its first start, its earlier resumes and its notes."""
    about = dict(about)
    if about.get("resumed_at") and (earlier := _read(path)[0]):
        before = [step for step in earlier["resumed_at"] if step < about["resumed_at"][0]]
        about["resumed_at"] = before + about["resumed_at"]
        about["started"] = earlier["started"]
        if about["notes"] is None:
            about["notes"] = earlier["notes"]
    text = json.dumps({"version": VERSION, "about": about, "structure": structure.to_json()})
    write_atomically(path, lambda draft: draft.write_text(text, "utf-8"))


def read_run(run: Path, rank: int | None) -> tuple[dict[str, Any], Structure]:
    """The lowest rank's description, and the structure of all ranks together."""
    files = sorted((run / FOLDER).glob("rank*.json" if rank is None else file_name(rank)))
    about: dict[str, Any] = {}
    structure = UNKNOWN
    for own_about, own_structure in map(_read, files):
        about, structure = about or own_about, joined([structure, own_structure])
    return about, structure


def _read(path: Path) -> tuple[dict[str, Any], Structure]:
    try:
        stored = json.loads(path.read_bytes())
        return stored["about"], Structure.from_json(stored["structure"])
    except FileNotFoundError:
        return {}, UNKNOWN
    except DAMAGE as error:
        report_damage(path, error)
        return {}, UNKNOWN
