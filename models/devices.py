"""Where and in what precision a model runs, and whether it fits. That is decided before anything large is loaded."""

import ctypes
import platform
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from ..core.downloads import size_text
from ..core.environment import read_environment
from ..core.errors import GproError, UsageError
from .catalog import ALIASES, ModelSpec
from .hub import parameter_count

T = TypeVar("T")

# Past this, a CPU takes minutes per row.
MAX_CPU_PARAMETERS = 2.5e9
WORKING_ROOM = 1.15
_TRIM_EVERY_SECONDS = 60


def pick_device() -> torch.device:
    device = torch.device(read_environment().device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"This machine has no {device}. Change or unset GPRO_DEVICE.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def pick_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is far slower than float32."""
    if (chosen := read_environment().dtype) is not None:
        return torch.float32 if chosen == "float32" else torch.bfloat16
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + unused)
    return int(psutil.virtual_memory().available)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@cache
def reuse_freed_memory() -> None:
    """Make glibc keep freed tensors' pages. Faulting in fresh ones took a third of a CPU training step.

    The heap then fragments without end, so the pages that are free are handed back now and then.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 1 << 30)

    def trim() -> None:
        while not threading.Event().wait(_TRIM_EVERY_SECONDS):
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="malloc_trim", daemon=True).start()


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    needed_bytes: int
    free_bytes: int

    def __str__(self) -> str:
        return (
            f"on {self.device} in {str(self.dtype).removeprefix('torch.')}: it needs at least "
            f"{size_text(self.needed_bytes)}, and {size_text(self.free_bytes)} is free"
        )


def place_model(spec: ModelSpec) -> Placement:
    spec, device = spec.base or spec, pick_device()
    parameters = ALIASES[spec.name].billions * 1e9 if spec.name in ALIASES else parameter_count(spec.location)
    dtype = pick_dtype(device)
    placement = Placement(device, dtype, round(WORKING_ROOM * parameters * dtype.itemsize), free_bytes(device))
    if device.type == "cpu" and parameters > MAX_CPU_PARAMETERS and read_environment().device is None:
        raise GproError(
            f"{spec.name} needs a GPU with {size_text(2 * WORKING_ROOM * parameters)} or more, and this machine has "
            "none. Mine through one with --server URL, try --model smolvlm-256m, or set GPRO_DEVICE=cpu to wait "
            "minutes a row."
        )
    if placement.needed_bytes > placement.free_bytes:
        raise GproError(
            f"{spec.name} does not fit {placement}. Use a smaller model, or serve this one on several GPUs and "
            "give --server URL."
        )
    return placement


@cache
def cuda_stream(device: int, purpose: str) -> torch.cuda.Stream:
    """Reused, because cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def alongside(inputs: Tensor, large: Callable[[Tensor], Tensor], small: Callable[[Tensor], T]) -> tuple[Tensor, T]:
    """Both results. On a GPU, the many small kernels of one run in the shadow of the other's large ones."""
    if not inputs.is_cuda:
        return large(inputs), small(inputs)
    current, side = torch.cuda.current_stream(), cuda_stream(inputs.device.index, "slow paths")
    side.wait_stream(current)
    with torch.cuda.stream(side):
        second = small(inputs)
    first = large(inputs)
    current.wait_stream(side)
    return first, second
