"""Folds norms, activations, residuals and scales into the products beside them, for fewer launches."""

from __future__ import annotations

from dataclasses import replace

import onnx_graphsurgeon as gs

from g4export.graph_passes.merge_projections import gelu_times
from g4export.graph_passes.program import Program, operands_of, other_input, producer, scalar
from g4export.plugins.ops import Activation, QuantLinear, QuantMoE

Product = QuantLinear | QuantMoE


def fuse_neighbours(program: Program) -> None:
    for node, op in program.products():
        if op.output_norm or op.residual or op.output_scale != 1:
            continue  # fused already, and the order of these steps is fixed
        fusion = _Fusion(program, node, op)
        fusion.take_input_norm()
        if len(node.outputs) == 1 and not fusion.take_activation():
            fusion.take_output_norm()
            fusion.take_residual()
            fusion.take_scale()
        if fusion.op != op:
            node.outputs.clear()
            program.put(fusion.op, fusion.operands, fusion.outputs)
    program.tidy()


class _Fusion:
    """A node as it grows. Each step takes one neighbour, if it is there."""

    def __init__(self, program: Program, node: gs.Node, op: Product) -> None:
        self.program, self.op = program, op
        self.operands, self.outputs = operands_of(node), list(node.outputs)

    def take_input_norm(self) -> None:
        if not self.op.input_norm and (norm := producer(self.operands["x"], "RMSNormalization")):
            self.operands["x"], self.operands["input_norm"] = norm.inputs
            self.op = replace(self.op, input_norm=True, epsilon=norm.attrs["epsilon"])

    def take_activation(self) -> bool:
        """Whether the node ends in an activation, after which nothing more is fused."""
        if not isinstance(self.op, QuantLinear):
            return False
        if self.op.activation != Activation.NONE:
            return True
        if product := gelu_times(self.program, self.outputs[0]):
            self.operands["factor"], self.outputs[0] = product
            self.op = replace(self.op, activation=Activation.GELU_TIMES)
        elif chain := self._chain("Div", "Tanh", "Mul"):
            divide, _, multiply = chain
            cap = scalar(divide.inputs[1])
            if cap and cap == scalar(multiply.inputs[1]):
                self.outputs[0] = multiply.outputs[0]
                self.op = replace(self.op, activation=Activation.SOFTCAP, softcap=cap)
        return self.op.activation != Activation.NONE

    def take_output_norm(self) -> None:
        norm = self._next("RMSNormalization")
        # A node has one epsilon for both of its norms.
        if norm and (not self.op.input_norm or self.op.epsilon == norm.attrs["epsilon"]):
            self.operands["output_norm"], self.outputs[0] = norm.inputs[1], norm.outputs[0]
            self.op = replace(self.op, output_norm=True, epsilon=norm.attrs["epsilon"])

    def take_residual(self) -> None:
        add = self._next("Add")
        # Where two branches meet, the first takes the sum and the second is its residual.
        if add and add.inputs[0] is self.outputs[0] and add.inputs[1].shape == self.outputs[0].shape:
            self.operands["residual"], self.outputs[0] = add.inputs[1], add.outputs[0]
            self.op = replace(self.op, residual=True)

    def take_scale(self) -> None:
        times = self._next("Mul")
        if times and (factor := scalar(other_input(times, self.outputs[0]))) is not None:
            self.outputs[0] = times.outputs[0]
            self.op = replace(self.op, output_scale=factor)

    def _next(self, op_type: str) -> gs.Node | None:
        return self.program.only_consumer(self.outputs[0], op_type)

    def _chain(self, *op_types: str) -> list[gs.Node]:
        """The nodes that follow, if they are these and nothing else reads between them."""
        nodes, tensor = [], self.outputs[0]
        for op_type in op_types:
            if (node := self.program.only_consumer(tensor, op_type)) is None:
                return []
            nodes.append(node)
            tensor = node.outputs[0]
        return nodes
