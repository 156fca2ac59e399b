"""A `tensorrt` bundle on the CPU: its custom ops run their launch plans and CUDA source in the emulator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from g4export import signature
from g4export.bundle.reader import DRAFTER_GRAPH, MODEL_GRAPH, TOWER_GRAPH, Bundle
from g4export.bundle.weights import ALIGNMENT
from g4export.plugins import emulator
from g4export.plugins.cuda.launch import USE_COUNTS
from g4export.plugins.ops import DOMAIN, OPS, parse
from g4export.runtime.backends.base import Settings, with_a_row
from g4export.runtime.backends.host import HostBackend
from g4export.runtime.backends.offload.banks import COUNT_BYTES, Banks
from g4export.runtime.backends.offload.slots import Offload


class _ExpertMemory:
    """The `Device` of expert offload. Both of its memories are the host's."""

    def __init__(self) -> None:
        self.blocks: dict[str, np.ndarray] = {}

    def allocate(self, nbytes: int) -> int:
        return self._block("the GPU's experts", nbytes).ctypes.data

    def pin(self, nbytes: int) -> tuple[np.ndarray, int]:
        block = self._block("the host's experts", nbytes)
        return block, block.ctypes.data

    def upload(self, target: int, source: np.ndarray) -> None:
        self.bytes_at(target, source.nbytes)[...] = source.view(np.uint8)

    def download(self, target: np.ndarray, source: int) -> None:
        target.view(np.uint8)[...] = self.bytes_at(source, target.nbytes)

    def wait(self) -> None:
        """Copies are made at once."""

    def bytes_at(self, address: int, nbytes: int) -> np.ndarray:
        (block,) = (block for block in self.blocks.values() if 0 <= address - block.ctypes.data < len(block))
        return block[address - block.ctypes.data :][:nbytes]

    def _block(self, name: str, nbytes: int) -> np.ndarray:
        raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
        self.blocks[name] = raw[-raw.ctypes.data % ALIGNMENT :][:nbytes]
        return self.blocks[name]


class _EmulatedOp(OpRun):
    op_domain = DOMAIN
    backend: EmulatedBackend

    def _run(self, *inputs: np.ndarray, **attributes: Any) -> tuple[np.ndarray, ...]:
        op = parse(self.onnx_node.op_type, attributes)
        extras = self.backend.extras(inputs[op.operands.index("table")]) if "table" in op.operands else {}
        return tuple(emulator.run(op, inputs, extras))


class EmulatedBackend(HostBackend):
    description = "the CUDA kernels, emulated on the CPU"
    has_layer_outputs = True

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle)
        self._memory = _ExpertMemory()
        self._offload = None if settings.memory_limit is None else self._fit(settings.memory_limit)
        self._model = _Graph(self, MODEL_GRAPH)
        self._drafter = _Graph(self, DRAFTER_GRAPH) if bundle.manifest.drafter else None

    def step(self, inputs: Mapping[str, np.ndarray]) -> None:
        if self._offload:
            self._offload.before_step(len(inputs[signature.POSITIONS]))
        self._outputs = self._model.run(with_a_row(inputs))

    def _draft(self, inputs: Mapping[str, np.ndarray]) -> None:
        assert self._drafter is not None
        self._draft_outputs = self._drafter.run(inputs)

    def encode_image(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return _Graph(self, TOWER_GRAPH).run(inputs)[signature.IMAGE_ROWS]

    def expert_tally(self) -> tuple[int, int]:
        return self._offload.tally() if self._offload else super().expert_tally()

    def close(self) -> None:
        del self._model, self._drafter, self._offload, self._memory
        super().close()

    def weight_bytes(self, name: str) -> np.ndarray:
        if self._offload and (address := self._offload.addresses.get(name)):
            return self._memory.bytes_at(address, self.weights.index[name].nbytes)
        return self.weights.mapped(name)

    def extras(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """What the QuantMoE with this table reaches beyond its operands."""
        if self._offload is None:
            return {}
        counts = self._memory.bytes_at(self._offload.use_counts[table.ctypes.data], COUNT_BYTES * len(table))
        return {USE_COUNTS.name: counts, **self._memory.blocks}

    def _fit(self, limit: int) -> Offload | None:
        """The limit is for weights and caches, since only an engine knows its activations."""
        files = [
            file for file in (MODEL_GRAPH, DRAFTER_GRAPH, TOWER_GRAPH) if file in self.bundle.manifest.files
        ]
        names = {value.name for file in files for value in _read_graph(self.bundle, file).graph.input}
        banks = Banks(self.bundle, names & self.weights.index.keys())
        room = banks.room(limit, sum(cache.nbytes for cache in self.caches.values()))
        return None if room is None else Offload(banks, room, self._memory)


def _read_graph(bundle: Bundle, file: str) -> onnx.ModelProto:
    return onnx.load(bundle.folder / file, load_external_data=False)


class _Graph:
    """ONNX's own reference implementation runs the few standard nodes."""

    def __init__(self, backend: EmulatedBackend, file: str) -> None:
        model = _read_graph(backend.bundle, file)
        ops = [type(name, (_EmulatedOp,), {"backend": backend}) for name in OPS]
        self._evaluator = ReferenceEvaluator(model, new_ops=ops)
        self._resident = {signature.cache(owner): cache for owner, cache in backend.caches.items()}
        for value in model.graph.input:
            if value.name in backend.weights.index:
                type_ = value.type.tensor_type
                array = backend.weight_bytes(value.name).view(
                    onnx.helper.tensor_dtype_to_np_dtype(type_.elem_type)
                )
                self._resident[value.name] = array.reshape([size.dim_value for size in type_.shape.dim])

    def run(self, inputs: Mapping[str, np.ndarray]) -> Any:
        """Every tensor, by name."""
        return self._evaluator.run(None, {**self._resident, **inputs}, intermediate=True)
