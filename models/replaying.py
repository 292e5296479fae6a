"""Keeping a GPU busy while decoding. A step is a thousand small kernels, and Python cannot launch them as fast
as they run; recorded as a CUDA graph, they are one launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from ..core.environment import read_environment

T = TypeVar("T")
Step = Callable[[], None]


@dataclass(frozen=True)
class Pace:
    """How the decode loop trades wasted work against waiting for the device and recording again."""

    check_every: int  # Steps between looks at which rows have finished.
    stretch: int  # Steps that share one size of cache.
    leaving_share: float  # Finished rows leave the batch once they are this share of it.
    replayed: Callable[[Step], Step]

    @property
    def may_wait(self) -> bool:
        return self.check_every == 1


def pace_for(device: torch.device) -> Pace:
    if device.type == "cpu":
        return Pace(check_every=1, stretch=1, leaving_share=0.05, replayed=lambda step: step)
    replayed = _CudaGraph if read_environment().cuda_graphs else lambda step: step
    return Pace(check_every=8, stretch=256, leaving_share=0.5, replayed=replayed)


@cache
def _stream(device: int, purpose: str) -> torch.cuda.Stream:
    """Reused, because cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


class _CudaGraph:
    """Runs the step as usual the first time, which also warms up its kernels, and records it for later calls."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph is not None:
            self._graph.replay()
            return
        current, recording = torch.cuda.current_stream(), _stream(torch.cuda.current_device(), "recording")
        recording.wait_stream(current)
        with torch.cuda.stream(recording):
            self._step()
        current.wait_stream(recording)
        graph = torch.cuda.CUDAGraph()
        # Recording runs nothing. Other threads, such as NCCL's, may go on using the device meanwhile.
        with torch.cuda.graph(graph, stream=recording, capture_error_mode="thread_local"):
            self._step()
        self._graph = graph


def alongside(inputs: Tensor, large: Callable[[Tensor], Tensor], small: Callable[[Tensor], T]) -> tuple[Tensor, T]:
    """Both results. On a GPU, the many small kernels of one run in the shadow of the other's large ones."""
    if not inputs.is_cuda:
        return large(inputs), small(inputs)
    current, side = torch.cuda.current_stream(), _stream(inputs.device.index, "slow paths")
    side.wait_stream(current)
    with torch.cuda.stream(side):
        second = small(inputs)
    first = large(inputs)
    current.wait_stream(side)
    return first, second
