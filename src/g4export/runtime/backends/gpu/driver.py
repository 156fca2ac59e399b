"""The CUDA driver API. The kernels' launcher makes the only other calls to it."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from g4export.errors import TargetError
from g4export.plugins.cuda.launcher import Launcher
from g4export.runtime.backends.gpu.cache_folder import cache_folder


class OutOfMemory(TargetError):
    pass


class Gpu:
    """The first visible GPU, in the primary context that TensorRT and ONNX Runtime use too.

    Addresses and streams are plain integers. Every copy is queued on a stream, and does not wait.
    """

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise TargetError("the cuda-bindings package is not installed") from error
        try:
            (status,) = driver.cuInit(0)
        except (OSError, RuntimeError) as error:
            raise TargetError("there is no NVIDIA driver") from error
        if int(status):
            raise TargetError(f"the NVIDIA driver finds no usable GPU ({status.name})")
        self._driver = driver
        self._device = _checked(driver.cuDeviceGet(0))
        self.name: str = _checked(driver.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.arch = 10 * major + minor
        self.integrated = bool(self._attribute("INTEGRATED"))  # it shares the host's memory, as on a Jetson
        self.total_bytes: int = _checked(driver.cuDeviceTotalMem(self._device))
        version = _checked(driver.cuDriverGetVersion())
        self.cuda_version = (version // 1000, version % 1000 // 10)

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.arch})"

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(self.arch, cache_folder("kernels"))

    def activate(self) -> None:
        """A context is current for one thread, and a server calls from many."""
        _checked(self._driver.cuCtxSetCurrent(self._context))

    def free_bytes(self) -> int:
        return _checked(self._driver.cuMemGetInfo())

    def allocate(self, nbytes: int) -> int:
        """On a boundary of 256 bytes."""
        return int(_checked(self._driver.cuMemAlloc(nbytes)))

    def free(self, address: int) -> None:
        self._driver.cuMemFree(address)

    def allocate_pinned(self, nbytes: int, mapped: bool = False) -> np.ndarray:
        flags = self._driver.CU_MEMHOSTALLOC_DEVICEMAP if mapped else 0
        address = int(_checked(self._driver.cuMemHostAlloc(nbytes, flags)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def mapped_address(self, pinned: np.ndarray) -> int:
        """Where kernels find a whole block that was allocated as `mapped`."""
        return int(_checked(self._driver.cuMemHostGetDevicePointer(pinned.ctypes.data, 0)))

    def free_pinned(self, address: int) -> None:
        self._driver.cuMemFreeHost(address)

    def create_stream(self) -> int:
        flags = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(_checked(self._driver.cuStreamCreate(flags)))

    def destroy_stream(self, stream: int) -> None:
        self._driver.cuStreamDestroy(self._stream(stream))

    def wait(self, stream: int) -> None:
        _checked(self._driver.cuStreamSynchronize(self._stream(stream)))

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        _checked(self._driver.cuMemsetD8Async(address, 0, nbytes, self._stream(stream)))

    def upload(self, target: int, source: np.ndarray, stream: int) -> None:
        arguments = (target, source.ctypes.data, source.nbytes, self._stream(stream))
        _checked(self._driver.cuMemcpyHtoDAsync(*arguments))

    def download(self, target: np.ndarray, source: int, stream: int) -> None:
        arguments = (target.ctypes.data, source, target.nbytes, self._stream(stream))
        _checked(self._driver.cuMemcpyDtoHAsync(*arguments))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        _checked(self._driver.cuMemcpyDtoDAsync(target, source, nbytes, self._stream(stream)))

    def capture(self, enqueue: Callable[[], None], stream: int) -> Any:
        """A CUDA graph of what `enqueue` queues, which is not run."""
        driver, handle = self._driver, self._stream(stream)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(driver.cuStreamBeginCapture(handle, mode))
        try:
            enqueue()
        finally:
            ending = driver.cuStreamEndCapture(handle)
        graph = _checked(ending)
        try:
            return _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

    def replay(self, graph: Any, stream: int) -> None:
        _checked(self._driver.cuGraphLaunch(graph, self._stream(stream)))

    def destroy_graph(self, graph: Any) -> None:
        self._driver.cuGraphExecDestroy(graph)

    @cached_property
    def _context(self) -> Any:
        """Made late, since it takes memory that a mere look at the GPU should not."""
        return _checked(self._driver.cuDevicePrimaryCtxRetain(self._device))

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(self._driver.cuDeviceGetAttribute(attribute, self._device))

    def _stream(self, stream: int) -> Any:
        return self._driver.CUstream(stream)


@cache
def the_gpu() -> Gpu:
    """The error, if there is none, is a clause that says why."""
    return Gpu()


def find_gpu() -> Gpu | None:
    with contextlib.suppress(TargetError):
        return the_gpu()
    return None


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemory("The GPU is out of memory. Close other programs that use it.")
    if int(status):
        raise TargetError(f"The CUDA driver failed with {status.name}. Run `g4export doctor`.")
    return values[0] if values else None
