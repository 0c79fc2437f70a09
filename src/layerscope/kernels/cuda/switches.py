"""The environment's switches. A value that was set when the package was built is the default."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "_source"


def _value(name: str, default: str) -> str:
    built_with = json.loads((SOURCE / "switches.json").read_text("utf-8"))
    return os.environ.get(name) or built_with.get(name) or default


def use_of_kernels() -> str:
    """ "auto"; "0" for the fallback; or "1" for an error from `watch` in place of the fallback."""
    value = _value("LAYERSCOPE_CUDA", "auto")
    if value not in ("auto", "0", "1"):
        raise ValueError(f"LAYERSCOPE_CUDA is {value!r}; expected auto, 0 or 1")
    return value


def chosen_architectures() -> list[int]:
    """Empty if any will do."""
    value = _value("LAYERSCOPE_CUDA_ARCHITECTURES", "")
    try:
        return [architecture_number(word) for word in value.replace(",", " ").split()]
    except ValueError:
        raise ValueError(
            f"LAYERSCOPE_CUDA_ARCHITECTURES is {value!r}; expected numbers such as 80,90"
        ) from None


def architecture_number(name: str) -> int:
    """90 for "sm_90" or "90". The kernels use nothing that is special to "sm_90a"."""
    match = re.fullmatch(r"(?:sm_)?(\d{2,3})[af]?", name)
    if match is None:
        raise ValueError(f"expected an architecture such as sm_90, got {name!r}")
    return int(match[1])
