from types import SimpleNamespace

import pytest
import torch

from gpro_data.core.errors import GproError
from gpro_data.core.layout import Layout
from gpro_data.models import devices
from gpro_data.models.catalog import resolve_model

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version {}). Please update your GPU driver"


def place(name, **options):
    return devices.place_model(resolve_model(name, Layout.at(None)), **options)


@pytest.mark.parametrize(
    ("said", "is_memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA driver error: out of memory", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nFailed to CUDA calloc 10485760 bytes", True),
        ("Failed to CUDA host alloc 2147483648 bytes", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`", False),
    ],
)
def test_every_librarys_failed_allocation_is_out_of_memory(said, is_memory):
    wrapper = RuntimeError("capture failed")
    wrapper.__cause__ = RuntimeError(said)
    assert devices.is_out_of_memory(RuntimeError(said)) == devices.is_out_of_memory(wrapper) == is_memory


@pytest.fixture
def cuda_fails(monkeypatch):
    def fail_with(message):
        def init():
            raise RuntimeError(message)

        monkeypatch.delenv("GPRO_DEVICE", raising=False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", init)

    return fail_with


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        (OLD_DRIVER.format(12040), r"up to 12\.4, .* Install NVIDIA driver 580 or later, or a CUDA 12 build of torch"),
        (OLD_DRIVER.format(11080), r"up to 11\.8, .* Install NVIDIA driver 580 or later\.$"),
        ("Error 802: system not yet initialized", "nvidia-smi.*Error 802"),
        ("Found no NVIDIA driver on your system.", "this machine has none"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_not_reported_as_missing(cuda_fails, message, advice):
    cuda_fails(message)
    with pytest.raises(GproError, match=advice):
        place("qwen2.5-vl-7b")


def test_with_an_old_driver_a_small_model_runs_on_the_cpu_unless_a_gpu_was_asked_for(cuda_fails, monkeypatch, caplog):
    cuda_fails(OLD_DRIVER.format(12020))
    assert [place("smolvlm-256m").device.type for _ in range(2)] == ["cpu", "cpu"]
    assert ["too old" in message for message in caplog.messages] == [True]
    monkeypatch.setenv("GPRO_DEVICE", "cuda")
    with pytest.raises(GproError, match="too old"):
        place("smolvlm-256m")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setenv("GPRO_BITS", "16")
    monkeypatch.setenv("GPRO_DTYPE", "float32")
    monkeypatch.setattr(devices, "pick_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(devices, "free_bytes", lambda device: 80 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * 10**9))


def test_a_small_or_busy_first_gpu_does_not_keep_a_model_from_the_others(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda n: SimpleNamespace(total_memory=(8e9, 80e9)[n]))
    monkeypatch.setattr(devices, "free_bytes", lambda device: 10**9)
    assert place("qwen2.5-vl-7b", on_any_gpu=True).device.type == "cuda"
    for name, on_any_gpu in (("qwen2.5-vl-7b", False), ("qwen2.5-vl-72b", True)):
        with pytest.raises(GproError, match="does not fit"):
            place(name, on_any_gpu=on_any_gpu)


@pytest.mark.parametrize(("dtype", "tf32"), [("bfloat16", True), ("float32", False)])
def test_tf32_is_on_unless_the_whole_model_is_in_float32(gpu, monkeypatch, dtype, tf32):
    monkeypatch.setenv("GPRO_DTYPE", dtype)
    torch.backends.cuda.matmul.allow_tf32 = not tf32
    place("qwen2.5-vl-7b")
    assert torch.backends.cuda.matmul.allow_tf32 == tf32
    torch.backends.cuda.matmul.allow_tf32 = False
