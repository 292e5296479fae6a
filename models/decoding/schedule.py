"""How decode steps are run on each kind of device."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...core.environment import read_environment
from ...core.errors import first_line
from ..devices import cuda_stream, is_out_of_memory

log = logging.getLogger(__name__)

Step = Callable[[], None]


@dataclass(frozen=True)
class StepSchedule:
    """How the decode loop trades wasted work against waiting for the device."""

    check_every: int  # Steps between looks at which rows have finished.
    page_tokens: int
    replayed: Callable[[Step], Step] | None = None  # Records a step at its first call, and replays it at the rest.

    @property
    def may_wait(self) -> bool:
        return self.check_every == 1 and self.replayed is None


def schedule_for(device: torch.device) -> StepSchedule:
    if device.type == "cpu":
        return StepSchedule(check_every=1, page_tokens=64)
    return StepSchedule(check_every=8, page_tokens=128, replayed=CudaGraph if read_environment().cuda_graphs else None)


class CudaGraph:
    """A step is a thousand small kernels, and Python cannot launch them as fast as they run. As a graph, they are one
    launch. The first call runs the step as usual, which warms up its kernels, and records it for later calls."""

    has_failed = False  # What stopped one recording would stop the next.

    def __init__(self, step: Step) -> None:
        self._step = step
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif CudaGraph.has_failed:
            self._step()
        else:
            current, recording = torch.cuda.current_stream(), cuda_stream(torch.cuda.current_device(), "recording")
            recording.wait_stream(current)
            try:
                with torch.cuda.stream(recording):  # This restores the stream, which a failed recording does not.
                    self._step()
                    self._record(recording)
            finally:
                current.wait_stream(recording)

    def _record(self, stream: torch.cuda.Stream) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # Recording runs nothing. Other threads, such as NCCL's, may go on using the device meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._step()
        except RuntimeError as error:
            for each in filter(None, (error, error.__context__)):  # Ending the recording can fail in its turn.
                if is_out_of_memory(each):  # The batch shrinks, and is recorded again.
                    raise each from None
            CudaGraph.has_failed = True
            log.warning("Decoding goes on without CUDA graphs, and so more slowly (%s)", first_line(error))
        else:
            self._graph = graph
