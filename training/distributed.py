"""The processes that train together, and the FSDP2 sharding of `--tune full`.

Each process calls the same collectives in the same order, whatever rows it has.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.environment import read_environment
from ..core.errors import GproError, first_line
from ..models.devices import pick_device

if TYPE_CHECKING:
    from accelerate import Accelerator
import copy

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..models.backbone.layers import DecoderStack
from ..models.backbone.model import Backbone
from ..models.backbone.sharing import fork

T = TypeVar("T")


# One process can be far behind: with the longest responses, or while it writes a large state.
TIMEOUT = timedelta(hours=2)


class LostContact(GproError):
    pass


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process writes files and reports."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value. It returns only once all have called it."""
        values = [value] * self.size
        if self.size > 1:
            with _in_contact():
                dist.all_gather_object(values, value)
        return values

    def total(self, counts: Mapping[str, float]) -> Counter[str]:
        summed: Counter[str] = Counter()
        for each in self.gather(dict(counts)):
            summed.update(each)
        return summed

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            with _in_contact():
                dist.all_reduce(flat)
            for tensor, summed in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(summed.view_as(tensor))


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LostContact(f"Lost contact with another process. Run again to resume ({first_line(error)})") from error


def new_accelerator(**options: Any) -> "Accelerator":
    from accelerate import Accelerator, InitProcessGroupKwargs
    from accelerate.utils import check_cuda_p2p_ib_support

    on_cpu = pick_device().type == "cpu"
    if not on_cpu and not check_cuda_p2p_ib_support():  # Accelerate refuses such cards without these.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    group = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=TIMEOUT)
    return Accelerator(cpu=on_cpu, kwargs_handlers=[group] if read_environment().world_size > 1 else [], **options)


@contextmanager
def join_process_group(*, shards: bool) -> Iterator[ProcessGroup]:
    """The processes that a launcher describes in the environment, or this process alone.

    With `shards`, even one process gets a group, so that FSDP is the one way that whole layers are trained.
    """
    had_group, environment = dist.is_initialized(), read_environment()
    try:
        if environment.world_size > 1:
            accelerator = new_accelerator()
            yield ProcessGroup(accelerator.process_index, accelerator.num_processes)
        else:
            if shards and not had_group:
                backend = "gloo" if pick_device().type == "cpu" else "nccl"
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
            yield ProcessGroup()
    finally:
        # A launcher's group stays for the next call: Accelerate joins only once in a process.
        if environment.world_size == 1 and dist.is_initialized() and not had_group:
            dist.destroy_process_group()


def sharded_copy(backbone: Backbone) -> DecoderStack:
    """It computes in the backbone's dtype. Made a layer at a time, so the float32 whole is never on one device."""
    mesh = init_device_mesh(backbone.device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(backbone.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    stack = fork(backbone.stack)
    for number, layer in enumerate(backbone.stack.layers):
        stack.layers[number] = copy.deepcopy(layer).float().requires_grad_()
        sharded = fully_shard(stack.layers[number], mesh=mesh, mp_policy=precision)
        # Losses are already divided by all processes' tokens, so gradients add up.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    fully_shard(stack, mesh=mesh, mp_policy=precision)
    return stack


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def whole(tensor: Tensor) -> Tensor:
    """A collective if the tensor is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """A whole tensor that every process has, split as `weight` is."""
    tensor = tensor.to(weight.device, copy=True)
    if isinstance(weight, DTensor) and tensor.shape == weight.shape:
        return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
    return tensor
