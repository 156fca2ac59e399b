"""Keeps the custom ops. Their packed weights stay inputs, which every engine binds to one mapped file."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from g4export.bundle.weights import Extent, WeightPlan
from g4export.graph_passes.program import Program, operands_of
from g4export.plugins.ops import QuantLinear, QuantMoE


def lower_custom(program: Program, plan: WeightPlan) -> None:
    def place(name: str) -> Extent:
        stored = program.prefix + name
        return plan.index.get(stored) or plan.add_matrix(stored, program.matrices[name])

    for node, op in program.custom_nodes(QuantLinear, QuantMoE):
        operands = operands_of(node)
        if isinstance(op, QuantLinear):
            for operand in op.matrix_operands:
                matrix = operands[operand]
                _declare_packed(program, matrix, place(matrix.name))
        else:
            bank, table = operands["bank"], operands["table"]
            extents = [place(name) for name in program.banks[bank.name]]
            _declare_packed(program, bank, plan.add_span(program.prefix + bank.name, extents[0], extents[-1]))
            offsets = np.array([extent.offset - extents[0].offset for extent in extents], np.int64)
            plan.add(program.prefix + table.name, offsets.nbytes, [offsets.copy])
            table.name = program.prefix + table.name
            program.stored.add(table.name)


def _declare_packed(program: Program, tensor: gs.Variable, extent: Extent) -> None:
    """As int32, which TensorRT takes unchanged and which keeps large tensors under 2^31 elements."""
    tensor.name, tensor.dtype, tensor.shape = program.prefix + tensor.name, np.int32, [extent.nbytes // 4]
    program.stored.add(tensor.name)
