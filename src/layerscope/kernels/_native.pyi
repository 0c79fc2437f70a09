from collections.abc import Callable

DTYPES: list[str]
INSTRUCTION_SETS: list[str]
CUDA_ARCHITECTURES: list[int]
ROW_OFFSETS: dict[str, int]
CHANNEL_OFFSETS: dict[str, int]
MAX_BINS: int
SCRATCH_BYTES: int
OPENMP: bool

def row_words(bins: int, /) -> int: ...
def move_rows(target: int, source: int, size: int, /) -> None: ...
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
    device: int,
    stream: int,
    /,
) -> None: ...
def instruction_set() -> str: ...
def select_instruction_set(name: str, /) -> None: ...
def range_is_usable(bins: int, lo: float, hi: float, float64: bool, /) -> bool: ...

class Target:
    def __init__(
        self, row: int, bins: int, lo: float, hi: float, factor: int, enabled: int, /
    ) -> None: ...
    def point_at(self, row: int, /) -> None: ...
    def add_cpu(
        self,
        data: int,
        dtype: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        threads: int,
        /,
    ) -> None: ...
    def quick_adder(
        self, exchange: object, count_threads: Callable[[], int], /
    ) -> Callable[[object], bool] | None: ...
    # This method and the functions below exist only in a build with CUDA.
    def add_cuda(
        self,
        data: int,
        dtype: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        scratch: int,
        device: int,
        stream: int,
        /,
    ) -> None: ...

def probe_cuda(device: int, /) -> str: ...
def ignore_captures_on_this_thread() -> None: ...
