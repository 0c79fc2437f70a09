"""What a benchmark found, and on which machine."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..data.sites import shown
from ..kernels.info import info
from ..tables import Rows, html_table, text_table
from .timing import Figure

FORMAT_VERSION = 1
_PEERS = ("cmn-ai", "fastai", "torchlens", "tensorboard")


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """A row for each case. A timed value has a `median`, and the quartiles `low` and `high`."""

    title: str
    rows: list[dict[str, Any]]
    machine: dict[str, Any]
    _columns: Mapping[str, tuple[str, str]]  # by key, a heading and a format
    dearest: list[tuple[str, str, float]] = dataclasses.field(default_factory=list)
    """The name and kind of the sites that read the most values, each with its share of them all."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        rows = [
            {key: v._asdict() if isinstance(v, Figure) else v for key, v in row.items()}
            for row in self.rows
        ]
        return {
            "version": FORMAT_VERSION,
            "title": self.title,
            "machine": self.machine,
            "rows": rows,
            "dearest": [{"name": n, "kind": k, "share": share} for n, k, share in self.dearest],
        }

    def __repr__(self) -> str:
        text = f"{self.title}\n{text_table(*self._table())}"
        sites = [(shown(name), kind, f"{share:.1%}") for name, kind, share in self.dearest]
        headings = "dearest sites", "kind", "share of the values read"
        return f"{text}\n\n{text_table(headings, sites)}" if sites else text

    def _repr_html_(self) -> str:
        return html_table(*self._table())

    def _table(self) -> tuple[list[str], Rows]:
        rows = [
            [_cell(row.get(key), form) for key, (_, form) in self._columns.items()]
            for row in self.rows
        ]
        return [heading for heading, _ in self._columns.values()], rows


def _cell(value: Any, form: str) -> str:
    if isinstance(value, Figure):
        return value.formatted(form)
    return "" if value is None else form.format(value)


def machine(device: torch.device) -> dict[str, Any]:
    versions = {name: d.version for name in _PEERS for d in metadata.distributions(name=name)}
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    hardware = {"device": str(device), "processor": _processor(), "gpu": gpu}
    return (
        hardware
        | {"platform": platform.platform(), "cuda": torch.version.cuda}
        | info()
        | {"peers": versions}
    )


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
