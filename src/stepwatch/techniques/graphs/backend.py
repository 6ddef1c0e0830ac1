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
        """Run a block on the capture's side stream, in order with the work before and after it."""

    def capture(
        self, run: Callable[[], Any], generators: Sequence[torch.Generator]
    ) -> tuple[Callable[[], None], Any]:
        """Record `run` without running it. Return the replay, and the outputs that it fills."""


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
        # If the garbage collector freed an older graph during a capture, CUDA would abort it.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with self.aside(), capturing:
                return graph.replay, run()
        finally:
            if was_collecting:
                gc.enable()
