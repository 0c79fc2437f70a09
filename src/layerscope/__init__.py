"""See what every layer of a PyTorch model does while it trains, cheaply enough to leave on.

The names here and in `layerscope.integrations` are the public API. Each is imported on first use,
so reading a run needs no torch and recording one needs no Matplotlib.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.diagnosis.diagnose import diagnose as diagnose
    from .analysis.diagnosis.findings import Finding as Finding
    from .analysis.diagnosis.findings import Thresholds as Thresholds
    from .analysis.html.report import report as report
    from .analysis.plots import plot_dead as plot_dead
    from .analysis.plots import plot_hist as plot_hist
    from .analysis.plots import plot_overview as plot_overview
    from .analysis.plots import plot_stats as plot_stats
    from .channels import Channels as Channels
    from .history import History as History
    from .inspection.calls import Call as Call
    from .inspection.calls import Capture as Capture
    from .inspection.calls import load_capture as load_capture
    from .inspection.capturing import capture as capture
    from .inspection.differences import Difference as Difference
    from .inspection.events import attach_hook as attach_hook
    from .inspection.graph import Graph as Graph
    from .inspection.tracing import trace as trace
    from .inspection.values import Placeholder as Placeholder
    from .integrations.cmn_ai.callbacks import ActivationStats as ActivationStats
    from .integrations.cmn_ai.callbacks import HooksCallback as HooksCallback
    from .integrations.cmn_ai.hooks import Hook as Hook
    from .integrations.cmn_ai.hooks import Hooks as Hooks
    from .integrations.cmn_ai.stats import compute_stats as compute_stats
    from .integrations.cmn_ai.stats import get_hist as get_hist
    from .integrations.cmn_ai.stats import get_min as get_min
    from .kernels.info import info as info
    from .kernels.summarize import summarize as summarize
    from .recording.monitor import Monitor as Monitor
    from .recording.watch import watch as watch
    from .storage.reader import load as load
    from .summary import Summary as Summary

_NAMES = {
    "summary": ["Summary"],
    "channels": ["Channels"],
    "history": ["History"],
    "kernels.info": ["info"],
    "kernels.summarize": ["summarize"],
    "storage.reader": ["load"],
    "recording.monitor": ["Monitor"],
    "recording.watch": ["watch"],
    "integrations.cmn_ai.callbacks": ["ActivationStats", "HooksCallback"],
    "integrations.cmn_ai.hooks": ["Hook", "Hooks"],
    "integrations.cmn_ai.stats": ["compute_stats", "get_hist", "get_min"],
    "inspection.events": ["attach_hook"],
    "inspection.capturing": ["capture"],
    "inspection.calls": ["Call", "Capture", "load_capture"],
    "inspection.differences": ["Difference"],
    "inspection.values": ["Placeholder"],
    "inspection.graph": ["Graph"],
    "inspection.tracing": ["trace"],
    "analysis.diagnosis.diagnose": ["diagnose"],
    "analysis.diagnosis.findings": ["Finding", "Thresholds"],
    "analysis.html.report": ["report"],
    "analysis.plots": ["plot_dead", "plot_hist", "plot_overview", "plot_stats"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerscope' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
