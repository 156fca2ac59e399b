"""The `tensorrt-rtx` target. Its engines hold their weights, and compile their kernels when they run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from g4export.bundle.reader import TOWER_GRAPH, Bundle
from g4export.runtime.backends.base import Settings
from g4export.runtime.backends.gpu.cache_folder import cache_folder
from g4export.runtime.backends.tensorrt.backend import EngineBackend, Runner
from g4export.runtime.backends.tensorrt.builder import DECODE


class RtxBackend(EngineBackend):
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._kernel_caches: dict[str, Any] = {}  # one for all of an engine's contexts, kept between runs
        super().__init__(bundle, settings)

    def _create_context(self, graph: str, profile: int, strategy: Any) -> Any:
        config = self._keep(self._engines[graph].create_runtime_config(), "make a runtime config")
        config.set_execution_context_allocation_strategy(strategy)
        if profile == DECODE and graph != TOWER_GRAPH:
            config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        if graph not in self._kernel_caches:
            self._kernel_caches[graph] = self._keep(config.create_runtime_cache(), "make a kernel cache")
            if (path := self._kernels_path(graph)) and path.exists():
                self._kernel_caches[graph].deserialize(path.read_bytes())  # it refuses one that does not suit
        config.set_runtime_cache(self._kernel_caches[graph])
        return self._engines[graph].create_execution_context(config)

    def _replayer(self, runner: Runner) -> Callable[[], None]:
        """The context captures for itself, once it has compiled kernels for these shapes."""
        return partial(self._enqueue, runner)

    def _release(self) -> None:
        for graph in list(self._kernel_caches):
            kernels = self._kernel_caches.pop(graph).serialize()
            if kernels and (path := self._kernels_path(graph)):
                with contextlib.suppress(OSError):
                    path.write_bytes(kernels)
        super()._release()

    def _kernels_path(self, graph: str) -> Path | None:
        folder = cache_folder("rtx")
        return folder and folder / self._files[graph].file.sha256
