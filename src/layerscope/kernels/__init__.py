"""From a tensor to a row: the gate, the native kernels and the fallback in torch operations."""

# torch goes first, so that the extension binds to torch's OpenMP runtime and shares its threads.
import torch  # noqa: F401
