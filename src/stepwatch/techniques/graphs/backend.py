"""The only part of `graph_step` that needs CUDA."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch


class Backend(Protocol):
    """What a stand-in for CUDA graphs has to provide."""

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Inside, work goes where the capture's will, in order with the work around the block."""

    def capture(
        self, run: Callable[[], Any], generators: Sequence[torch.Generator]
    ) -> tuple[Callable[[], None], Any]:
        """Record ``run`` without effect. Returns the replay, and the outputs that it fills."""


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def capture(
        self, run: Callable[[], Any], generators: Sequence[torch.Generator]
    ) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(action="ignore"):  # From torch 2.14 it is not needed.
            for generator in generators:
                graph.register_generator_state(generator)
        # "thread_local" lets a DataLoader's pin-memory thread carry on. The outer block puts the
        # current stream back, which torch.cuda.graph does not do after a failure.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        with contextlib.ExitStack() as undo:
            # If the garbage collector freed an older graph during a capture, CUDA would abort it.
            if gc.isenabled():
                undo.callback(gc.enable)
            gc.disable()
            with self.aside(), capturing:
                outputs = run()
        return graph.replay, outputs
