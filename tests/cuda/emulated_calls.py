"""An op's launches in the emulator, for the tests and the benchmark that look below `emulator.run`."""

from dataclasses import replace

import numpy as np
from op_reference import packed_inputs

from g4export.plugins.cuda.plans import output_widths, plan_for
from g4export.plugins.emulator.device import execute


def emulate(op, operands, change_launch=lambda launch: launch):
    """The packed operands by name, and what was read from each buffer."""
    inputs = packed_inputs(op, operands)
    plan = plan_for(op, [array.shape for array in inputs])
    plan = replace(plan, launches=tuple(map(change_launch, plan.launches)))
    arrays = dict(zip(op.operands, inputs, strict=True))
    outputs = [np.empty((len(inputs[0]), width), np.float32) for width in output_widths(op)]
    return arrays, execute(plan, arrays, outputs, count_reads=True)
