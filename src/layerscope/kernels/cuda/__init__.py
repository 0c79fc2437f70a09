"""The CUDA kernels: compiled at first use, cached on disk, and checked on their own device."""
