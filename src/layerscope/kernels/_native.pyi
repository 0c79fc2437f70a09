from collections.abc import Callable
from typing import Any

DTYPES: list[str]
INSTRUCTION_SETS: list[str]
CUDA_KERNELS: dict[str, int]  # by name, the size of the parameter
NOT_INSTALLED: int
ROW_OFFSETS: dict[str, int]
CHANNEL_OFFSETS: dict[str, int]
MAX_BINS: int
SCRATCH_BYTES: int
OPENMP: bool

def row_words(bins: int, /) -> int: ...
def call_all(calls: list[tuple[Any, ...]], /) -> None: ...
def move_rows(target: Any, source: Any, /) -> None: ...
def add_channels(
    data: int,
    dtype: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    channels: int,
    stride: int,
    totals: int,
    enabled: int,
    threads: int,
    queue: Queue | None,
    /,
) -> tuple[str, int] | None: ...
def add_to_all(
    targets: list[Target | None], exchange: Any, array: Any, loss_scale: int, threads: int, /
) -> bool: ...
def instruction_set() -> str: ...
def select_instruction_set(name: str, /) -> None: ...
def range_is_usable(bins: int, lo: float, hi: float, float64: bool, /) -> bool: ...
def bin_starts(bins: int, lo: float, hi: float, float64: bool, /) -> list[float]: ...

class Contexts:
    def __init__(self, makers: tuple[Any, ...], then: Callable[[], object], /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Launcher:
    def __init__(
        self, functions: list[int], context: int, processors: int, shared_bytes: int, /
    ) -> None: ...
    def install(self, kernel: str, function: int, /) -> None: ...

class Queue:
    def __init__(
        self, launcher: Launcher, device_type: int, device_index: int, scratch: int, stream: int, /
    ) -> None: ...

class Target:
    def __init__(
        self, row: int, bins: int, lo: float, hi: float, enabled: int, queue: Queue | None, /
    ) -> None: ...
    def point_at(self, row: int, /) -> None: ...
    def add(
        self,
        data: int,
        dtype: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        loss_scale: int,
        threads: int,
        /,
    ) -> tuple[str, int] | None: ...
    def quick_adder(
        self, exchange: object, count_threads: Callable[[], int], /
    ) -> Callable[[object, int], bool] | None: ...
