"""The processes that train together. Each calls the same collectives in the same order, whatever rows it has."""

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

T = TypeVar("T")

# One process can be far behind: with the longest responses, or while it writes a large state.
PATIENCE = timedelta(hours=2)


class LostContact(GproError):
    pass


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes files and reports."""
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

    def add_up(self, tensors: Sequence[Tensor]) -> None:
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
    group = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=PATIENCE)
    return Accelerator(cpu=on_cpu, kwargs_handlers=[group] if read_environment().world_size > 1 else [], **options)


@contextmanager
def join_team(*, shards: bool) -> Iterator[Team]:
    """The team that a launcher describes in the environment, or this process alone.

    With `shards`, even one process gets a group, so that FSDP is the one way that whole layers are trained.
    """
    had_group, environment = dist.is_initialized(), read_environment()
    try:
        if environment.world_size > 1:
            accelerator = new_accelerator()
            yield Team(accelerator.process_index, accelerator.num_processes)
        else:
            if shards and not had_group:
                backend = "gloo" if pick_device().type == "cpu" else "nccl"
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
            yield Team()
    finally:
        # A launcher's group stays for the next call: Accelerate joins only once in a process.
        if environment.world_size == 1 and dist.is_initialized() and not had_group:
            dist.destroy_process_group()
