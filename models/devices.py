"""Choosing where, and in what precision, a model runs."""

import ctypes
import platform

import psutil
import torch

from ..core.environment import read_environment
from ..core.errors import UsageError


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


def reuse_freed_memory() -> None:
    """Make glibc keep freed tensors' pages. Faulting in fresh ones took a third of a CPU training step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 1 << 30)
