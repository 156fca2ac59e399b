"""Which targets this machine can build engines for and run."""

from __future__ import annotations

import importlib.util
from typing import Any

from g4export.errors import TargetError
from g4export.plugins.cuda.compiler import nvrtc_version
from g4export.plugins.cuda.launch import OLDEST_ARCH
from g4export.runtime.backends.gpu.driver import the_gpu
from g4export.runtime.backends.tensorrt.library import PLUGINS, RTX, RTX_ARCHS, TITLES, import_tensorrt

GPU_TARGETS = (PLUGINS, RTX, "cuda")  # the best first


def best_target() -> str:
    return next((target for target in GPU_TARGETS if obstacle(target) is None), "cpu")


def obstacle(target: str) -> str | None:
    """A clause that says why a GPU target cannot run here."""
    try:
        gpu = the_gpu()
        check_arch(target, gpu.arch)
        if target == "cuda":
            _check_cuda_provider()
        elif target in TITLES:
            need_builder(target)
        if gpu.arch >= OLDEST_ARCH:
            _check_nvrtc()
    except TargetError as error:
        return str(error)
    return None


def need_gpu(target: str) -> None:
    if problem := obstacle(target):
        emulate = ", or check this one with `g4export verify --emulate`" if target == PLUGINS else ""
        raise TargetError(
            f"This machine cannot run a {target} bundle: {problem}. `g4export doctor` says what to install. "
            f"Or build with --target cpu{emulate}."
        )


def need_builder(target: str) -> Any:
    """The target's TensorRT package. The error is a clause."""
    trt = import_tensorrt(target)
    if importlib.util.find_spec("polygraphy") is None:
        raise TargetError("Polygraphy is not installed")
    return trt


def check_arch(target: str, arch: int) -> None:
    """The error is a clause."""
    if target == PLUGINS and arch < OLDEST_ARCH:
        raise TargetError(f"the CUDA kernels need sm_{OLDEST_ARCH} or later, not sm_{arch}")
    if target == RTX and arch not in RTX_ARCHS:
        raise TargetError(
            f"TensorRT-RTX is for {', '.join(f'sm_{known}' for known in RTX_ARCHS)}, not sm_{arch}"
        )


def _check_cuda_provider() -> None:
    try:
        import onnxruntime

        providers = onnxruntime.get_available_providers()
    except (AttributeError, ImportError):  # removing one of two ONNX Runtimes leaves an empty package
        providers = []
    if "CUDAExecutionProvider" not in providers:
        raise TargetError("onnxruntime-gpu is not installed, or onnxruntime has overwritten it")


def _check_nvrtc() -> None:
    try:
        nvrtc_version()
    except TargetError as error:
        raise TargetError("there is no NVRTC library of the same major version as cuda-bindings") from error
