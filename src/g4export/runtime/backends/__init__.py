"""One backend for each way of running a bundle."""

from __future__ import annotations

import logging
import pkgutil

from g4export.bundle.probe import Probe
from g4export.bundle.reader import PROBE, Bundle
from g4export.errors import BundleError, OptionError, TargetError, needs_compiler
from g4export.runtime.backends.base import Backend, Settings
from g4export.targets import TARGETS

__all__ = ["Backend", "Settings", "open_backend"]

# Each target's class, which takes a Bundle and Settings. They are named, since a device can import only some.
_BACKENDS = {
    "cpu": "ort_cpu:OrtCpuBackend",
    "onnx": "ort_cpu:OrtCpuBackend",
    "cuda": "ort_cuda:OrtCudaBackend",
    "tensorrt": "tensorrt.with_plugins:TensorRTBackend",
    "tensorrt-rtx": "tensorrt.rtx:RtxBackend",
}
_EMULATOR = "emulated:EmulatedBackend"


def open_backend(bundle: Bundle, settings: Settings) -> Backend:
    target = bundle.manifest.target
    _check(target, settings)
    on_gpu = TARGETS[target].gpu and not settings.emulate
    if on_gpu:
        from g4export.runtime.backends.availability import need_gpu

        need_gpu(target)
    with needs_compiler("Emulation" if settings.emulate else f"Running a {target} bundle"):
        backend_class = pkgutil.resolve_name(
            f"{__name__}.{_EMULATOR if settings.emulate else _BACKENDS[target]}"
        )
    backend: Backend = backend_class(bundle, settings)
    if on_gpu and settings.self_test:
        try:
            _self_test(bundle, backend)
        except BaseException:
            backend.close()
            raise
    return backend


def _check(target: str, settings: Settings) -> None:
    if target not in _BACKENDS:
        raise BundleError(f"This bundle is for the target {target}, which is not known. Upgrade g4export.")
    if target == "tensorrt":
        return
    if settings.memory_limit is not None:
        advice = (
            "Weights are mapped on the CPU, so limit the process instead, as with `docker run --memory`."
            if target == "cpu"
            else "Leave the limit out, or rebuild with --target tensorrt."
        )
        raise OptionError(
            f"Only a tensorrt bundle can keep to a memory limit, and this is for {target}. {advice}"
        )
    if settings.emulate:
        raise OptionError(f"Only a tensorrt bundle can be emulated, and this one is for {target}.")


def _self_test(bundle: Bundle, backend: Backend) -> None:
    """At every load, since a driver or a library can change under an engine. It takes a few steps."""
    from g4export.runtime.verification import compare

    verdict = compare(bundle, backend, Probe.read(bundle.folder / PROBE))
    if verdict.first_difference:
        raise TargetError(
            f"On {backend.description}, the bundle does not match its stored outputs: {verdict}. "
            "Run `g4export verify`, or try another --target."
        )
    if verdict.first_unproven:
        logging.getLogger("g4export").warning("The engine's self-test is inconclusive: %s.", verdict)
