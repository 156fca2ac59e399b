"""A bundle's engines. Each has a record of what it was built from and for, and none is in the manifest."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from g4export.bundle.manifest import FileRecord
from g4export.bundle.reader import DRAFTER_GRAPH, MODEL_GRAPH, TOWER_GRAPH, WEIGHTS, Bundle
from g4export.errors import TargetError
from g4export.plugins.cuda import plans
from g4export.runtime.backends.gpu.cache_folder import cache_folder
from g4export.runtime.backends.tensorrt.library import RTX, TITLES
from g4export.version import __version__

_BUILDER = "g4export.runtime.backends.tensorrt.builder"
_OLDEST_PORTABLE_ARCH = 80  # of a TensorRT-RTX engine that is built for no one architecture
_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Platform:
    """What an engine is for."""

    library: str  # with its version
    gpu: str
    arch: int | None

    @classmethod
    def of(cls, target: str, version: str, arch: int | None, gpu_name: str = "") -> Platform:
        """A TensorRT engine is tuned on one model of GPU. TensorRT-RTX's suits a whole architecture."""
        library = f"{TITLES[target]} {version}"
        if target != RTX:
            return cls(library, f"{gpu_name} (sm_{arch})", arch)
        return cls(library, f"sm_{arch}" if arch else f"any RTX GPU from sm_{_OLDEST_PORTABLE_ARCH}", arch)

    def __str__(self) -> str:
        return f"{self.gpu} with {self.library}"

    def serves(self, wanted: Platform) -> bool:
        portable = self.arch is None and (wanted.arch or 0) >= _OLDEST_PORTABLE_ARCH
        return self.library == wanted.library and (self.gpu == wanted.gpu or portable)


@dataclass(frozen=True)
class Engine:
    path: Path
    platform: Platform
    source: str  # a digest of all else that shaped it
    file: FileRecord
    activation_bytes: tuple[int, ...]  # that the builder planned for each profile

    @classmethod
    def read(cls, path: Path) -> Engine | None:
        try:
            fields = json.loads(_record_path(path).read_bytes())
            platform, file = Platform(**fields["platform"]), FileRecord(**fields["file"])
            return cls(path, platform, fields["source"], file, tuple(fields["activation_bytes"]))
        except (OSError, KeyError, TypeError, ValueError):
            return None

    def write_record(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "path"}
        _record_path(self.path).write_text(json.dumps(fields, indent=1) + "\n")


def recorded_engines(bundle: Bundle) -> list[Engine]:
    """Those in the bundle's own folder, whatever they are for."""
    engines = (Engine.read(_engine_path(bundle.folder, graph)) for graph in _graphs(bundle))
    return [engine for engine in engines if engine]


def ensure_engines(bundle: Bundle, platform: Platform, announce: bool = True) -> dict[str, Engine]:
    """The engine of each graph, built unless a good one is there. If a build fails, nothing is replaced."""
    engines, _ = _find(bundle, bundle.folder, platform)
    if len(engines) == len(_graphs(bundle)):
        return engines
    folder = _writable_folder(bundle, platform)
    with _one_builder(folder):
        engines, reasons = _find(bundle, folder, platform)  # another process may have built them meanwhile
        if reasons and announce:
            reason = next(iter(reasons.values()))
            _LOG.warning(f"Building engines for {platform} in {folder}: {reason}. It may take minutes.")
        return engines | _build_all(bundle, list(reasons), folder, platform)


def _find(bundle: Bundle, folder: Path, platform: Platform) -> tuple[dict[str, Engine], dict[str, str]]:
    """The good engines, and for each other graph the reason why it has none."""
    engines, reasons = {}, {}
    for graph in _graphs(bundle):
        engine = Engine.read(_engine_path(folder, graph))
        if engine is None or not engine.path.is_file():
            reasons[graph] = "there are none yet"
        elif not engine.platform.serves(platform):
            reasons[graph] = f"{engine.path.name} is for {engine.platform}"
        elif engine.source != _source_digest(bundle, graph):
            reasons[graph] = f"{engine.path.name} is from another graph or another version of g4export"
        elif FileRecord.of(engine.path) != engine.file:
            reasons[graph] = f"{engine.path.name} has the wrong checksum"
        else:
            engines[graph] = engine
    return engines, reasons


def _build_all(bundle: Bundle, graphs: list[str], folder: Path, platform: Platform) -> dict[str, Engine]:
    partials = {graph: _engine_path(folder, graph).with_suffix(".engine.partial") for graph in graphs}
    try:
        engines = {graph: _build(bundle, graph, path, platform) for graph, path in partials.items()}
        for graph, engine in engines.items():
            engines[graph] = replace(engine, path=engine.path.replace(_engine_path(folder, graph)))
            engines[graph].write_record()
        return engines
    finally:
        for path in partials.values():
            path.unlink(missing_ok=True)


def _build(bundle: Bundle, graph: str, path: Path, platform: Platform) -> Engine:
    target = bundle.manifest.target
    timings = None if target == RTX else cache_folder("timings")  # TensorRT-RTX times nothing
    job = {
        "target": target,
        "graph": str((bundle.folder / graph).absolute()),
        "engine": str(path.absolute()),
        "prefill_chunk": bundle.manifest.prefill_chunk,
        "arch": platform.arch,
        "timing_cache": timings and str(timings / _digest(platform)),
    }
    status, log = run_builder(json.dumps(job))
    if status:
        raise TargetError(f"{platform.library} could not build {graph}: {_cause(status, log)}")
    planned = tuple(map(int, re.findall(r"Total Activation Memory: (\d+)", log)))
    return Engine(path, platform, _source_digest(bundle, graph), FileRecord.of(path), planned)


def run_builder(job: str) -> tuple[int, str]:
    """Its exit status and its log."""
    result = subprocess.run(
        [sys.executable, "-m", _BUILDER, job],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # -m searches the working folder first, and neither the user's nor a bundle's may supply code.
        cwd=Path(__file__).parents[4],
    )
    return result.returncode, result.stdout.decode(errors="replace")


def _cause(status: int, log: str) -> str:
    if status == -signal.SIGKILL:
        return (
            "it was killed, most likely for lack of memory. Try a smaller --prefill-chunk or --max-context."
        )
    lines = log.strip().splitlines()
    errors = [line.removeprefix("[E] ") for line in lines if line.startswith("[E] ")]
    last = (errors or lines or ["no message"])[-1][:400]
    return f"{last} (exit status {status}). Run `g4export doctor`."


def _writable_folder(bundle: Bundle, platform: Platform) -> Path:
    if os.access(bundle.folder, os.W_OK):
        return bundle.folder
    sources = [_source_digest(bundle, graph) for graph in _graphs(bundle)]
    if folder := cache_folder(f"engines/{_digest((platform, sources))}"):
        return folder
    raise TargetError(
        f"{bundle.folder} needs engines for {platform}, and neither it nor the cache folder can be written. "
        "Set XDG_CACHE_HOME to a folder that can."
    )


@contextlib.contextmanager
def _one_builder(folder: Path) -> Iterator[None]:
    """The lock is on a file, since a bundle that is being staged holds that of its folder."""
    try:
        with (folder / "model.engine.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise TargetError(f"Engines cannot be written to {folder}: {error}. Check the disk.") from error


def _source_digest(bundle: Bundle, graph: str) -> str:
    """TensorRT-RTX's engine holds the weights. TensorRT's holds the sizes of the plans' workspaces."""
    manifest = bundle.manifest
    if manifest.target == RTX:
        contents: object = manifest.files[WEIGHTS].sha256
    else:
        contents = [__version__, *map(Path.read_bytes, sorted(Path(plans.__file__).parent.glob("*.py")))]
    return _digest((manifest.files[graph].sha256, manifest.prefill_chunk, contents))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _graphs(bundle: Bundle) -> list[str]:
    return [graph for graph in (MODEL_GRAPH, DRAFTER_GRAPH, TOWER_GRAPH) if graph in bundle.manifest.files]


def _engine_path(folder: Path, graph: str) -> Path:
    return (folder / graph).with_suffix(".engine")


def _record_path(engine: Path) -> Path:
    return engine.with_suffix(".engine.json")
