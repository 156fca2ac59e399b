"""Runs launch plans on a GPU through the CUDA driver API."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from g4export.errors import TargetError
from g4export.plugins.cuda.compiler import compile_kernel
from g4export.plugins.cuda.launch import MAX_SHARED_BYTES, Addresses, Kernel, Plan


class Launcher:
    """Holds kernels for the life of the process. `load` and `run` need the same current CUDA context."""

    def __init__(self, arch: int, cache_folder: Path | None) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._arch = arch
        self._cache_folder = cache_folder
        self._functions: dict[Kernel, Any] = {}

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compiles and loads those that are new. Call it before capturing a CUDA graph."""
        driver = self._driver
        missing = sorted(set(kernels) - self._functions.keys())
        with ThreadPoolExecutor(max_workers=4) as pool:
            cubins = list(pool.map(self._compile, missing))
        for kernel, cubin in zip(missing, cubins, strict=True):
            image = np.frombuffer(cubin, np.uint8)
            (module,) = _checked(driver.cuModuleLoadData(image.ctypes.data), kernel)
            (function,) = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()), kernel)
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, MAX_SHARED_BYTES), kernel)
            self._functions[kernel] = function

    def run(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        """Queues the plan's launches. It allocates nothing on the device and never waits."""
        driver = self._driver
        for launch in plan.launches:
            # The driver takes a pointer to each argument, and copies the values before it returns.
            words = np.array([addresses.word(argument) for argument in launch.arguments], np.uint64)
            pointers = np.array([words.ctypes.data + 8 * index for index in range(len(words))], np.uint64)
            shape = (*launch.grid, launch.threads, 1, 1, launch.shared_bytes)
            function = self._functions[launch.kernel]
            result = driver.cuLaunchKernel(function, *shape, driver.CUstream(stream), pointers.ctypes.data, 0)
            _checked(result, launch.kernel)

    def _compile(self, kernel: Kernel) -> bytes:
        return compile_kernel(kernel, self._arch, self._cache_folder)


def _checked(result: tuple[Any, ...], kernel: Kernel) -> tuple[Any, ...]:
    status, *values = result
    if int(status):
        raise TargetError(f"The CUDA driver refused {kernel} with {status.name}. Run `g4export doctor`.")
    return tuple(values)
