"""Tests that take `machine` run on stand-ins, and again on a real GPU under `pytest -m gpu`."""

import shutil
import sys
from functools import cache

import onnxruntime
import pytest
from bundles import tiny_bundle

import g4export
from g4export.bundle.reader import Bundle
from g4export.runtime.backends import ort_cuda
from g4export.runtime.backends.availability import obstacle
from g4export.runtime.backends.gpu import cache_folder, driver
from g4export.runtime.backends.tensorrt import engines
from tests.tensorrt import stand_in_engines


class Machine:
    def __init__(self, scratch):
        self._scratch = scratch

    def bundle(self, family, target, quant="none", **options):
        """A copy with no engines yet."""
        return self.copy(tiny_bundle(family, target, quant, no_engine=True, **options))

    def copy(self, bundle):
        self.folder = shutil.copytree(bundle, self._scratch / "copy")
        return self.folder

    def load(self, *arguments, **options):
        return g4export.load(self.bundle(*arguments, **options))


class RealMachine(Machine):
    def copy(self, bundle):
        target = Bundle(bundle).manifest.target
        if problem := obstacle(target):
            pytest.skip(f"needs a GPU for {target}: {problem}")
        return super().copy(bundle)


# The real registry takes each plugin once, so one package serves every test.
_package = cache(stand_in_engines.as_package)


@pytest.fixture
def stand_ins(monkeypatch, tmp_path):
    for module in ("cuda.bindings", "polygraphy"):
        pytest.importorskip(module)
    from tests.tensorrt.stand_in_driver import StandInDriver

    machine = Machine(tmp_path)
    machine.gpu = StandInDriver(monkeypatch)
    machine.enqueues, machine.restored_kernels, machine.in_place, machine.cuda_libraries = 0, [], True, True
    for name, real_name in (("tensorrt", "tensorrt_lean"), ("tensorrt_rtx", "tensorrt_rtx")):
        package = _package(name, real := pytest.importorskip(real_name))
        package.Runtime = stand_in_engines.stand_in_tensorrt(real, machine.gpu, machine)
        monkeypatch.setitem(sys.modules, name, package)
    machine.tensorrt = sys.modules["tensorrt"]
    monkeypatch.setattr(engines, "run_builder", stand_in_engines.stand_in_builder)
    machine.tensorrt.TensorFormat = sys.modules["tensorrt_rtx"].TensorFormat
    monkeypatch.setattr(ort_cuda, "onnxruntime", with_cuda := stand_in_engines.as_package("ort", onnxruntime))
    monkeypatch.setattr(
        with_cuda, "InferenceSession", stand_in_engines.stand_in_session(machine.gpu, machine)
    )
    monkeypatch.setattr(with_cuda, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(cache_folder, "_root", lambda: tmp_path / "cache")
    driver.the_gpu.cache_clear()
    yield machine
    driver.the_gpu.cache_clear()


@pytest.fixture(params=["stand-ins", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, tmp_path):
    return request.getfixturevalue("stand_ins") if request.param == "stand-ins" else RealMachine(tmp_path)
