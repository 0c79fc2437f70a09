"""What will watching cost on this machine? `layerscope bench` is the same from a shell."""

from .kernel import kernel_cost
from .results import Results
from .training import step_cost

__all__ = ["Results", "kernel_cost", "step_cost"]
