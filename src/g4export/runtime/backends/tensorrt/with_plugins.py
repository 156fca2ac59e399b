"""The `tensorrt` target. Its engines call our plugins, and their weights are inputs, so experts can move."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from g4export import signature
from g4export.bundle.reader import TOWER_GRAPH, Bundle
from g4export.bundle.weights import ALIGNMENT
from g4export.errors import OptionError, TargetError
from g4export.plugins.cuda.launch import round_up
from g4export.plugins.tensorrt import plugins
from g4export.runtime.backends.base import Settings
from g4export.runtime.backends.gpu.driver import Gpu, the_gpu
from g4export.runtime.backends.gpu.memory import Buffer, Memory, mebibytes
from g4export.runtime.backends.offload.banks import Banks
from g4export.runtime.backends.offload.slots import Offload
from g4export.runtime.backends.tensorrt.backend import EngineBackend, Runner
from g4export.runtime.backends.tensorrt.library import PLUGINS, import_tensorrt


class TensorRTBackend(EngineBackend):
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        gpu = the_gpu()
        if settings.memory_limit is not None and gpu.integrated:
            raise OptionError(
                f"{gpu} shares the host's memory, so offloading experts would free none. "
                "Leave the memory limit out, and use `g4export plan` to find a build that fits."
            )
        self._host = plugins.register(import_tensorrt(PLUGINS))
        self._host.device = gpu
        self._offload: Offload | None = None
        super().__init__(bundle, settings)

    def expert_tally(self) -> tuple[int, int]:
        if self._offload is None:
            return super().expert_tally()
        self._gpu.activate()
        return self._offload.tally()

    def _open(self) -> None:
        super()._open()
        if self._offload:
            self._offload.ignore_uses()

    def _run_model(self, tokens: int, rows: int) -> None:
        if self._offload:
            self._offload.before_step(tokens)
        super()._run_model(tokens, rows)

    def _create_context(self, graph: str, profile: int, strategy: Any) -> Any:
        return self._engines[graph].create_execution_context(strategy)

    def _enqueue(self, runner: Runner) -> None:
        with plugins.interrupts_held():
            super()._enqueue(runner)

    def _replayer(self, runner: Runner) -> Callable[[], None]:
        self._gpu.wait(self._stream)
        captured = self._gpu.capture(partial(self._enqueue, runner), self._stream)
        self._cleanup.callback(self._gpu.destroy_graph, captured)
        return partial(self._gpu.replay, captured, self._stream)

    def _failure(self, action: str) -> Exception:
        error, self._host.error = self._host.error, None
        return error or super()._failure(action)

    def _place_weights(self, names: set[str]) -> dict[str, Buffer]:
        if (limit := self._settings.memory_limit) is not None:
            banks = Banks(self._bundle, names)
            if (room := banks.room(limit, self._memory.held_bytes + self._bytes_to_come())) is not None:
                return self._offloaded(banks, room) | super()._place_weights(banks.other_weights)
        return super()._place_weights(names)

    def _bytes_to_come(self) -> int:
        """What is allocated after the weights: activations, the drafter's outputs and the vision tower."""
        manifest = self._bundle.manifest
        sizes = [self._activation_bytes()]
        if manifest.drafter:  # its logits, their ids, its hidden row and its draft
            sizes += [4 * manifest.model.vocab_size] * 2 + [4 * manifest.model.hidden_size, 4]
        if tower := self._files.get(TOWER_GRAPH):
            index = self._bundle.weight_index()
            sizes += [index[name].nbytes for name in index if name.startswith(signature.TOWER_PREFIX)]
            sizes.append(max(tower.activation_bytes, default=0))
        return sum(round_up(size, ALIGNMENT) for size in sizes)

    def _offloaded(self, banks: Banks, room: int) -> dict[str, Buffer]:
        """Places the experts, and returns the banks and their tables."""
        self._offload = Offload(banks, room, _ExpertMemory(self._gpu, self._stream, self._memory))
        for table, counts in self._offload.use_counts.items():
            self._host.use_counts[table] = counts
            self._cleanup.callback(self._host.use_counts.pop, table)
        return {
            name: Buffer(address, (banks.index[name].nbytes,), np.dtype(np.uint8))
            for name, address in self._offload.addresses.items()
        }


class _ExpertMemory:
    """The `Device` of expert offload. It adds to the account of `memory`, and lasts as long."""

    def __init__(self, gpu: Gpu, stream: int, memory: Memory) -> None:
        self._gpu, self._stream, self._memory = gpu, stream, memory

    def allocate(self, nbytes: int) -> int:
        return self._memory.allocate_bytes("experts", nbytes).address

    def pin(self, nbytes: int) -> tuple[np.ndarray, int]:
        try:
            array = self._memory.pinned((nbytes,), np.uint8, mapped=True)
            return array, self._gpu.mapped_address(array)
        except TargetError as error:
            raise TargetError(
                f"{mebibytes(nbytes)} of host memory could not be pinned for offloaded experts. "
                "Free some, or raise the memory limit. WSL2 allows less than Linux does."
            ) from error

    def upload(self, target: int, source: np.ndarray) -> None:
        self._gpu.upload(target, source, self._stream)

    def download(self, target: np.ndarray, source: int) -> None:
        self._gpu.download(target, source, self._stream)

    def wait(self) -> None:
        self._gpu.wait(self._stream)
