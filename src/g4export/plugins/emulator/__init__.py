"""Runs the ops' launch plans and CUDA source on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from g4export.plugins.cuda.launch import ALIGNMENT
from g4export.plugins.cuda.plans import operand_dtype, output_widths, plan_for
from g4export.plugins.emulator.device import execute
from g4export.plugins.ops import Op, SharedKVAttention


def run(
    op: Op, inputs: Sequence[np.ndarray], extras: Mapping[str, np.ndarray] | None = None
) -> list[np.ndarray]:
    """The op's outputs, for inputs in the order of `op.operands`.

    A cache is updated in place, and an owner returns that array as its second output.
    `extras` is other memory that the kernels may reach: use counts, and experts outside their bank.
    """
    given = dict(zip(op.operands, inputs, strict=True))
    for name, array in given.items():
        if array.dtype != operand_dtype(name):
            raise TypeError(f"{type(op).__name__} takes {name} as {operand_dtype(name)}, not {array.dtype}")
    operands = {name: _as_on_device(array) for name, array in given.items()}
    outputs = [np.full((len(inputs[0]), width), np.nan, np.float32) for width in output_widths(op)]
    execute(plan_for(op, [array.shape for array in inputs]), {**operands, **(extras or {})}, outputs)
    if isinstance(op, SharedKVAttention) and op.owner:
        if operands["cache"] is not given["cache"]:
            given["cache"][...] = operands["cache"]
        outputs.append(given["cache"])
    return outputs


def _as_on_device(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0 else array.copy()
