"""Whether what will run a lowered graph takes every node of it."""

from __future__ import annotations

from g4export.graph_passes.check import InvariantError
from g4export.graph_passes.program import Program, operands_of
from g4export.plugins.cuda.plans import plan_op
from g4export.plugins.ops import OPS, QuantLinear, QuantMoE, SharedKVAttention

# Of the operators in Gemma's graphs, those that both TensorRT 10.3's parser and the CUDA provider list.
_COMMON = frozenset(
    {"Abs", "Add", "ArgMax", "Cast", "Clip", "Concat", "Cos", "Div", "Gather", "Gemm", "Greater", "Identity"}
    | {"MatMul", "Max", "Mod", "Mul", "Pow", "ReduceMax", "ReduceMean", "ReduceSum", "Reshape", "ScatterND"}
    | {"Sin", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "TopK", "Transpose"}
    | {"Unsqueeze", "Where"}
)
_TENSORRT = _COMMON | {"Gelu", *OPS}
# For each target, and each version of its runtime that differs: the newest opset, and the operators.
_RUNTIMES: dict[str, dict[str, tuple[int, frozenset[str]]]] = {
    "tensorrt": {
        "TensorRT 10.3 to 10.14": (20, _TENSORRT),
        "TensorRT 10.15 to 11": (23, _TENSORRT | {"RMSNormalization"}),
    },
    "cuda": {"ONNX Runtime's CUDA provider": (18, _COMMON | {"MatMulNBits", "MultiHeadAttention"})},
}


def check_operators(program: Program, target: str) -> None:
    used, problems = {node.op for node in program.graph.nodes}, []
    for runtime, (newest_opset, operators) in _RUNTIMES.get(target, {}).items():
        lacking = sorted(used - operators)
        if program.graph.opset > newest_opset:
            lacking.insert(0, f"opset {program.graph.opset}")
        if lacking:
            problems.append(f"{runtime} lacks {', '.join(lacking)}")
    if problems:
        raise InvariantError("; ".join(problems))
    if target == "tensorrt":
        # Planning refuses a shape that the kernels cannot take, before the bundle reaches a device.
        for node, op in program.custom_nodes(QuantLinear, QuantMoE, SharedKVAttention):
            cache = operands_of(node).get("cache")
            plan_op(op, 1, 0 if cache is None else cache.shape[2])
