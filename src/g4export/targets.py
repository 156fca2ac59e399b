"""What each `--target` asks of the graph."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from g4export.errors import OptionError
from g4export.plugins import cpu


class Form(str, Enum):
    """How a graph spells the custom ops."""

    CUSTOM = "custom"  # as they are
    DEQUANTIZE = "dequantize"  # standard ONNX
    NBITS = "nbits"  # standard ONNX, and ONNX Runtime's MatMulNBits


@dataclass(frozen=True)
class Target:
    name: str
    form: Form
    gpu: bool
    summary: str


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", Form.CUSTOM, gpu=False, summary="ONNX Runtime with g4export's CPU kernels"),
        Target("tensorrt", Form.CUSTOM, gpu=True, summary="TensorRT with g4export's plugins"),
        Target("tensorrt-rtx", Form.DEQUANTIZE, gpu=True, summary="TensorRT-RTX"),
        Target("cuda", Form.NBITS, gpu=True, summary="ONNX Runtime's CUDA provider"),
        Target("onnx", Form.DEQUANTIZE, gpu=False, summary="any ONNX runtime"),
    )
}
_STOCK_CPU = Target(
    "cpu",
    Form.NBITS,
    gpu=False,
    summary="ONNX Runtime's slower stock operators, as no CPU kernels were compiled. "
    + cpu.HOW_TO_GET_KERNELS,
)


def choose_target(name: str) -> Target:
    if name not in TARGETS:
        raise OptionError(f"There is no target {name!r}. Use auto, {', '.join(TARGETS)}.")
    return _STOCK_CPU if name == "cpu" and cpu.library_path() is None else TARGETS[name]


def target_of(name: str, form: Form) -> Target:
    """That of a bundle."""
    return _STOCK_CPU if (name, form) == (_STOCK_CPU.name, _STOCK_CPU.form) else TARGETS[name]
