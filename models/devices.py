"""Where and in what precision a model runs, and whether it fits. That is decided before anything large is loaded."""

import ctypes
import gc
import logging
import platform
import re
import shutil
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from ..core.downloads import size_text
from ..core.environment import read_environment
from ..core.errors import GproError, UsageError, first_line
from .catalog import ModelSpec

log = logging.getLogger(__name__)

T = TypeVar("T")

# Past this, a CPU takes minutes per row.
MAX_CPU_PARAMETERS = 2.5e9
WORKING_ROOM = 1.15
# What training/sizing.py comes to for LoRA, as a multiple of the weights and a constant. This needs no loaded model.
_LORA_ROOM, _LORA_BYTES = 1.3, 4e9
_OFFERED_SHARE = 0.97  # Of a GPU's memory. The rest is the driver's.
_TRIM_EVERY_SECONDS = 60
FOUR_BIT_ADVICE = ' 4-bit weights take about a third of the memory: pip install ".[4bit]", and set GPRO_BITS=4.'
# Only torch's own allocator raises OutOfMemoryError. These are the words of the CUDA runtime and driver, of cuBLAS,
# cuSOLVER and cuDNN, of NCCL, and of the CPU's allocator.
_ALLOCATION_FAILED = re.compile(
    r"out of memory|CUDA_ERROR_OUT_OF_MEMORY|_ALLOC(ATION)?_FAILED|Failed to CUDA \w* ?\w?alloc|can't allocate memory"
    r"|std::bad_alloc"
)
# By major version of CUDA. Within one, any driver runs any build of torch.
_FIRST_DRIVERS = {12: 525, 13: 580}


def pick_device() -> torch.device:
    chosen = read_environment().device
    if chosen == "cpu" or (chosen is None and not _has_cuda()):
        return torch.device("cpu")
    device = torch.device(chosen or "cuda")
    if not _has_cuda() and (trouble := gpu_trouble()):
        raise GproError(trouble)
    if not _has_cuda() or (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"This machine has no {device}. Change or unset GPRO_DEVICE.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _has_cuda() -> bool:
    with warnings.catch_warnings(action="ignore"):  # `gpu_trouble` says it better.
        return torch.cuda.is_available()


def gpu_trouble() -> str | None:
    """What to install, if this machine has a GPU that torch cannot use."""
    if torch.version.cuda is None:
        if shutil.which("nvidia-smi") is None:
            return None
        return f"PyTorch {torch.__version__} cannot use this machine's GPU. Install a CUDA build from pytorch.org."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if found := re.search(r"driver on your system is too old \(found version (\d+)\)", str(error)):
            return _old_driver_advice(int(found[1]), torch.version.cuda)
        if not re.search("Found no NVIDIA driver|No CUDA GPUs are available", str(error)):
            return f"PyTorch cannot use this machine's GPU. Check that `nvidia-smi` works ({first_line(error)})"
    return None


def _old_driver_advice(driver: int, built_for: str) -> str:
    """`driver` is the newest CUDA that it runs, written as 12040 for 12.4."""
    major, first = driver // 1000, _FIRST_DRIVERS.get(int(built_for.partition(".")[0]))
    newer = f"NVIDIA driver {first} or later" if first else f"a driver for CUDA {built_for}"
    older = f", or a CUDA {major} build of torch and torchvision from pytorch.org" if major in _FIRST_DRIVERS else ""
    return (
        f"The GPU's driver is too old: it runs CUDA up to {major}.{driver % 1000 // 10}, and PyTorch "
        f"{torch.__version__} needs CUDA {built_for}. Install {newer}{older}."
    )


def gpus_in_use() -> list[int]:
    """Every visible GPU, unless GPRO_DEVICE names one or the CPU."""
    if (device := pick_device()).type == "cpu":
        return []
    return list(range(torch.cuda.device_count())) if read_environment().device in (None, "cuda") else [device.index]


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


def release_gpu_memory() -> None:
    """Before another model or process needs it: torch keeps the memory of the tensors that this one has dropped."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, RuntimeError) and _ALLOCATION_FAILED.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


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
    four_bit: bool = False

    def __str__(self) -> str:
        precision = "4 bits" if self.four_bit else str(self.dtype).removeprefix("torch.")
        return (
            f"on {self.device} in {precision}: it needs at least "
            f"{size_text(self.needed_bytes)}, and {size_text(self.free_bytes)} is free"
        )


def outgrows_gpu(parameters: float, *, for_lora: bool) -> bool:
    """By the GPU's size and not by what is free just now, so that every stage and every rerun agree."""
    if (device := pick_device()).type == "cpu":
        return False
    weights = parameters * pick_dtype(device).itemsize
    needed = _LORA_ROOM * weights + _LORA_BYTES if for_lora else WORKING_ROOM * weights
    return bool(needed > _OFFERED_SHARE * torch.cuda.get_device_properties(device).total_memory)


def place_model(spec: ModelSpec, *, on_any_gpu: bool = False) -> Placement:
    """Refuses a model that cannot run here, and sets the precision of float32 products for one that can.

    `on_any_gpu` judges by the largest GPU's size. This one may be in use, and asking what is free takes some of it.
    """
    spec, device = spec.base or spec, pick_device()
    parameters, dtype = spec.parameters, pick_dtype(device)
    weights = parameters * dtype.itemsize
    if spec.four_bit:
        from .backbone.four_bit import skeleton, weight_bytes  # It imports transformers.

        weights = weight_bytes(skeleton(spec.location), dtype, four_bit=True)
    sizes = [torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus_in_use()] if on_any_gpu else []
    room = max(sizes) if sizes else free_bytes(device)
    placement = Placement(device, dtype, round(WORKING_ROOM * weights), room, spec.four_bit)
    if device.type == "cpu" and read_environment().device is None:
        _check_without_gpu(spec, parameters)
    if device.type == "cuda":
        # For the float32 modules on a bfloat16 base, whose own rounding is eight times as coarse as TF32's.
        torch.backends.cuda.matmul.allow_tf32 = dtype is torch.bfloat16
    if placement.needed_bytes > placement.free_bytes:
        raise GproError(
            f"{spec.name} does not fit {placement}. Use a smaller model, or mine this one on several GPUs with the "
            f"vllm extra or --server URL.{'' if spec.four_bit else FOUR_BIT_ADVICE}"
        )
    return placement


def _check_without_gpu(spec: ModelSpec, parameters: float) -> None:
    trouble = gpu_trouble()
    if parameters > MAX_CPU_PARAMETERS:
        raise GproError(
            trouble
            or f"{spec.name} needs a GPU with {size_text(2 * WORKING_ROOM * parameters)} or more, and this machine has "
            "none. Mine through one with --server URL, try --model smolvlm-256m, or set GPRO_DEVICE=cpu to wait "
            "minutes a row."
        )
    if trouble:
        _warn_once(f"{trouble} Until then, models run on the CPU.")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@cache
def cuda_stream(device: int, purpose: str) -> torch.cuda.Stream:
    """Reused, because cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def alongside(inputs: Tensor, large: Callable[[Tensor], Tensor], small: Callable[[Tensor], T]) -> tuple[Tensor, T]:
    """Both results. On a GPU, the many small kernels of one run in the shadow of the other's large ones."""
    if not inputs.is_cuda:
        return large(inputs), small(inputs)
    current, side = torch.cuda.current_stream(inputs.device), cuda_stream(inputs.device.index, "slow paths")
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            second = small(inputs)
        return large(inputs), second
    finally:  # Or a graph that is being recorded could not end, and would hide the error.
        current.wait_stream(side)
