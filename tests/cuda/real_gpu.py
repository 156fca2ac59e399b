"""Runs and times one op on a real GPU, for the `gpu` tests and benchmarks/cuda_kernels.py."""

import time
from contextlib import ExitStack

import numpy as np

from g4export.plugins.cuda.launch import Addresses
from g4export.plugins.cuda.plans import output_widths, plan_for
from g4export.runtime.backends.gpu.driver import the_gpu

_BEYOND_L2_BYTES = 1 << 29
_REPLAYS = 20


class RealGpu:
    def __init__(self):
        self._gpu = the_gpu()
        self._gpu.activate()
        self._stream = self._gpu.create_stream()

    def run(self, op, inputs):
        """As `emulator.run`."""
        outputs = [np.empty((len(inputs[0]), width), np.float32) for width in output_widths(op)]
        with ExitStack() as cleanup:
            plan, addresses = self._place(op, inputs, cleanup)
            self._gpu.launcher.run(plan, addresses, self._stream)
            sources = list(addresses.outputs)
            if "key" in op.operands:
                outputs.append(inputs[op.operands.index("cache")])
                sources.append(addresses.operands["cache"])
            for array, source in zip(outputs, sources, strict=True):
                if array.size:
                    self._gpu.download(array, source, self._stream)
            self._gpu.wait(self._stream)
        return outputs

    def op_seconds(self, op, inputs):
        """One call's time in a CUDA graph. Calls cycle through copies of the inputs that overflow L2."""
        copies = min(_BEYOND_L2_BYTES // sum(array.nbytes for array in inputs) + 2, 1024)
        with ExitStack() as cleanup:
            calls = [self._place(op, inputs, cleanup) for _ in range(copies)]

            def enqueue():
                for plan, addresses in calls:
                    self._gpu.launcher.run(plan, addresses, self._stream)

            return self._graph_seconds(enqueue) / copies

    def bandwidth(self):
        """Bytes a second that a large copy reads and writes. A Jetson does not report its memory's clock."""
        size = _BEYOND_L2_BYTES // 2
        with ExitStack() as cleanup:
            source, target = (self._holding(np.zeros(size, np.uint8), cleanup) for _ in range(2))
            return 2 * size / self._graph_seconds(lambda: self._gpu.copy(target, source, size, self._stream))

    def _holding(self, array, cleanup):
        """The address of a copy on the GPU."""
        array = np.ascontiguousarray(array)
        address = self._gpu.allocate(max(array.nbytes, 1))
        cleanup.callback(self._gpu.free, address)
        if array.size:
            self._gpu.upload(address, array, self._stream)
            self._gpu.wait(self._stream)
        return address

    def _place(self, op, inputs, cleanup):
        def not_a_number(nbytes):
            return self._holding(np.full(nbytes, 0xFF, np.uint8), cleanup)

        plan = plan_for(op, [array.shape for array in inputs])
        self._gpu.launcher.load(plan.kernels)
        operands = {
            name: self._holding(array, cleanup) for name, array in zip(op.operands, inputs, strict=True)
        }
        outputs = [not_a_number(4 * len(inputs[0]) * width) for width in output_widths(op)]
        return plan, Addresses(operands, outputs, not_a_number(plan.workspace_bytes))

    def _graph_seconds(self, enqueue):
        """One replay's share of a run of them, at its best of three."""
        graph, seconds = self._gpu.capture(enqueue, self._stream), []
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(_REPLAYS):
                self._gpu.replay(graph, self._stream)
            self._gpu.wait(self._stream)
            seconds.append(time.perf_counter() - start)
        self._gpu.destroy_graph(graph)
        return min(seconds) / _REPLAYS
