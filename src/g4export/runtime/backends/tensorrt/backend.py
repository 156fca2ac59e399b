"""Running engines: what TensorRT and TensorRT-RTX share."""

from __future__ import annotations

import mmap
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from g4export import signature
from g4export.bundle.reader import DRAFTER_GRAPH, MODEL_GRAPH, TOWER_GRAPH, Bundle
from g4export.errors import TargetError
from g4export.runtime.backends.base import MAX_DECODE_TOKENS, Settings
from g4export.runtime.backends.gpu.backend import GpuBackend
from g4export.runtime.backends.gpu.driver import the_gpu
from g4export.runtime.backends.gpu.memory import Buffer, Memory
from g4export.runtime.backends.tensorrt.builder import DECODE, PREFILL
from g4export.runtime.backends.tensorrt.engines import Platform, ensure_engines
from g4export.runtime.backends.tensorrt.library import import_tensorrt

_DTYPES = {"FLOAT": np.float32, "INT32": np.int32}  # of the drafter's outputs
_VARYING = (*signature.STEP_INPUTS, *signature.TOWER_INPUTS)


class Runner:
    """An execution context. It keeps what it was last bound to."""

    def __init__(self, context: Any, names: list[str], failure: Callable[[str], Exception]) -> None:
        self.context, self._names, self._failure = context, names, failure
        self._bound: dict[str, Buffer] = {}

    def bind(self, buffers: Mapping[str, Buffer]) -> None:
        for name in self._names:
            if (buffer := buffers[name]) == self._bound.get(name):
                continue
            if name in _VARYING and not self.context.set_input_shape(name, buffer.shape):
                raise self._failure(f"take {name} with the shape {buffer.shape}")
            if not self.context.set_tensor_address(name, buffer.address):
                raise self._failure(f"bind {name}")
            self._bound[name] = buffer


class EngineBackend(GpuBackend):
    """A CUDA graph is tied to its context's shapes, so each size of decode step has a context of its own.

    They share the engine, the weights and, since they take turns on one stream, their activations' memory.
    """

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        target, gpu = bundle.manifest.target, the_gpu()
        self._trt = import_tensorrt(target)
        platform = Platform.of(target, self._trt.__version__, gpu.arch, gpu.name)
        self.description = f"{platform.library} on {gpu}"
        self._files = ensure_engines(bundle, platform)
        self._engines: dict[str, Any] = {}
        self._objects: list[Any] = []  # TensorRT's, which must be destroyed in reverse
        self._runners: list[Runner] = []
        self._decoders: dict[int, Callable[[], None]] = {}  # by the step's tokens
        self._tower: Runner | None = None
        super().__init__(bundle, settings)

    @abstractmethod
    def _create_context(self, graph: str, profile: int, strategy: Any) -> Any:
        """With this ExecutionContextAllocationStrategy. None if TensorRT fails."""

    @abstractmethod
    def _replayer(self, runner: Runner) -> Callable[[], None]:
        """A function that queues again, as a CUDA graph, what this runner has just run."""

    def _place_weights(self, names: set[str]) -> dict[str, Buffer]:
        """Those that the model's engine and the drafter's take as inputs."""
        return self._memory.upload_weights(self._bundle, names)

    def _open(self) -> None:
        self._cleanup.callback(self._release)
        self._runtime = self._keep(self._trt.Runtime(_logger(self._trt)), "start")
        graphs = [graph for graph in self._files if graph != TOWER_GRAPH]
        for graph in graphs:
            self._deserialize(graph)
        self._weights = self._place_weights(self._weight_names(graphs))
        self._activations = self._memory.allocate_bytes("activations", self._activation_bytes())

        chunk = self._bundle.manifest.prefill_chunk
        self._prefiller = self._runner(MODEL_GRAPH, PREFILL)
        # Running each shape once loads its kernels, and lets TensorRT do what a capture could not record.
        positions = np.arange(chunk, dtype=np.int32)
        self._upload(dict.fromkeys((signature.POSITIONS, signature.HORIZONS, signature.WANTED), positions))
        self._prefill(chunk, 1)
        for size in range(1, min(MAX_DECODE_TOKENS, chunk) + 1):
            self._decoders[size] = self._fixed_step(MODEL_GRAPH, self._step_buffers(size, size))
        if drafter := self._engines.get(DRAFTER_GRAPH):
            outputs = {
                name: (tuple(drafter.get_tensor_shape(name)), _DTYPES[drafter.get_tensor_dtype(name).name])
                for name in _tensor_names(drafter)
                if drafter.get_tensor_mode(name) == self._trt.TensorIOMode.OUTPUT
            }
            self._draft = self._fixed_step(DRAFTER_GRAPH, self._drafter_buffers(outputs))
        self._gpu.wait(self._stream)

    def _run_model(self, tokens: int, rows: int) -> None:
        if tokens == rows and tokens in self._decoders:
            self._decoders[tokens]()
        else:
            self._prefill(tokens, rows)

    def _run_drafter(self) -> None:
        self._draft()

    def _run_tower(self, buffers: dict[str, Buffer], memory: Memory) -> None:
        if self._tower is None:
            self._tower = self._open_tower()
        self._tower.bind(buffers | self._tower_weights)
        # For this image, since the engine's own figure is for the largest budget.
        if not (nbytes := self._tower.context.update_device_memory_size_for_shapes()):
            raise self._failure("size the vision tower's activations")
        activations = memory.allocate_bytes("activations", nbytes)
        self._tower.context.set_device_memory(activations.address, activations.nbytes)
        self._enqueue(self._tower)

    def _open_tower(self) -> Runner:
        if TOWER_GRAPH not in self._engines:  # an earlier image may have run out of memory after this
            self._deserialize(TOWER_GRAPH)
        self._tower_weights = self._memory.upload_weights(self._bundle, self._weight_names([TOWER_GRAPH]))
        return self._runner(TOWER_GRAPH, profile=0)

    def _prefill(self, tokens: int, rows: int) -> None:
        self._prefiller.bind(self._step_buffers(tokens, rows) | self._weights)
        self._enqueue(self._prefiller)

    def _fixed_step(self, graph: str, buffers: dict[str, Buffer]) -> Callable[[], None]:
        """A function that queues a step over these buffers."""
        runner = self._runner(graph, DECODE)
        runner.bind(buffers | self._weights)
        self._enqueue(runner)
        return self._replayer(runner)

    def _enqueue(self, runner: Runner) -> None:
        if not runner.context.execute_async_v3(self._stream):
            raise self._failure("run the engine")

    def _deserialize(self, graph: str) -> None:
        path, size = self._files[graph].path, self._files[graph].file.size
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plan:
            engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None and self._gpu.free_bytes() < size:
            raise self._memory.exhausted("engine's weights", size)
        self._engines[graph] = self._keep(engine, f"load {path}")

    def _weight_names(self, graphs: list[str]) -> set[str]:
        names = {name for graph in graphs for name in _tensor_names(self._engines[graph])}
        return names & self._bundle.weight_index().keys()

    def _activation_bytes(self) -> int:
        return max(engine.device_memory_size_v2 for engine in self._engines.values())

    def _runner(self, graph: str, profile: int) -> Runner:
        context = self._create_context(
            graph, profile, self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if context is None or (profile and not context.set_optimization_profile_async(profile, self._stream)):
            raise self._failure("make an execution context")
        if graph != TOWER_GRAPH:
            context.set_device_memory(self._activations.address, self._activations.nbytes)
        self._runners.append(Runner(context, _tensor_names(self._engines[graph]), self._failure))
        return self._runners[-1]

    def _release(self) -> None:
        for runner in self._runners:
            runner.context = None
        self._engines, self._runtime = {}, None
        while self._objects:
            self._objects.pop()

    def _keep(self, made: Any, action: str) -> Any:
        if made is None:
            raise self._failure(action)
        self._objects.append(made)
        return made

    def _failure(self, action: str) -> Exception:
        return TargetError(
            f"{self.description} could not {action}, with {self._gpu.free_bytes() >> 20} MiB free. "
            "Its log is above. Run `g4export doctor`."
        )


@cache
def _logger(trt: Any) -> Any:
    """TensorRT goes on using the first logger that it was given, even after that one's model has closed."""
    return trt.Logger(trt.Logger.ERROR)


def _tensor_names(engine: Any) -> list[str]:
    return [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
