from .analysis.comparison import compare as compare
from .analysis.diagnosis.diagnose import diagnose as diagnose
from .analysis.diagnosis.findings import Finding as Finding
from .analysis.diagnosis.findings import Thresholds as Thresholds
from .analysis.html.report import report as report
from .analysis.plots import plot_dead as plot_dead
from .analysis.plots import plot_hist as plot_hist
from .analysis.plots import plot_overview as plot_overview
from .analysis.plots import plot_stats as plot_stats
from .data.channels import Channels as Channels
from .data.history import History as History
from .data.summary import Summary as Summary
from .inspection.calls import Call as Call
from .inspection.calls import Capture as Capture
from .inspection.calls import load_capture as load_capture
from .inspection.capturing import capture as capture
from .inspection.differences import Difference as Difference
from .inspection.events import attach_hook as attach_hook
from .inspection.graph import Graph as Graph
from .inspection.incidents import load_incident as load_incident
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
from .recording.alerts import TrainingFault as TrainingFault
from .recording.monitor import Monitor as Monitor
from .recording.watch import watch as watch
from .storage.reader import load as load

__version__: str
__all__: list[str]
