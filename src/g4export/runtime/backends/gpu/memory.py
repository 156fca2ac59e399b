"""A backend's memory on the GPU, and the weights' way there."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from g4export.bundle.manifest import damaged
from g4export.bundle.reader import WEIGHTS, Bundle
from g4export.bundle.weights import ALIGNMENT
from g4export.plugins.cuda.launch import round_up
from g4export.runtime.backends.gpu.driver import Gpu, OutOfMemory

_UPLOAD_BYTES = 16 << 20


@dataclass(frozen=True)
class Buffer:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, count: int, first: int = 0) -> Buffer:
        row_bytes = self.nbytes // self.shape[0]
        return Buffer(self.address + first * row_bytes, (count, *self.shape[1:]), self.dtype)


Layouts = Mapping[str, tuple[tuple[int, ...], DTypeLike]]  # a shape and a type for each name


class Memory:
    """Allocates until `cleanup` closes, and keeps the account that explains running out."""

    def __init__(self, gpu: Gpu, stream: int, cleanup: ExitStack) -> None:
        self._gpu, self._stream, self._cleanup = gpu, stream, cleanup
        self._held: Counter[str] = Counter()

    @property
    def held_bytes(self) -> int:
        return self._held.total()

    def allocate(self, purpose: str, layouts: Layouts) -> dict[str, Buffer]:
        """Zeroed buffers in one block, since the driver rounds each large block up to 2 MiB."""
        offsets, nbytes = {}, 0
        for name, (shape, dtype) in layouts.items():
            offsets[name] = nbytes
            nbytes += round_up(math.prod(shape) * np.dtype(dtype).itemsize, ALIGNMENT)
        nbytes = max(nbytes, ALIGNMENT)
        try:
            start = self._gpu.allocate(nbytes)
        except OutOfMemory:
            raise self.exhausted(purpose, nbytes) from None
        self._cleanup.callback(self._gpu.free, start)
        self._held[purpose] += nbytes
        self._gpu.clear(start, nbytes, self._stream)
        return {
            name: Buffer(start + offsets[name], shape, np.dtype(dtype))
            for name, (shape, dtype) in layouts.items()
        }

    def allocate_one(self, purpose: str, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        return self.allocate(purpose, {purpose: (shape, dtype)})[purpose]

    def allocate_bytes(self, purpose: str, nbytes: int) -> Buffer:
        return self.allocate_one(purpose, (nbytes,), np.uint8)

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike, mapped: bool = False) -> np.ndarray:
        """Host memory that the GPU copies to and from without waiting. If `mapped`, kernels can read it."""
        array = self._gpu.allocate_pinned(math.prod(shape) * np.dtype(dtype).itemsize, mapped)
        self._cleanup.callback(self._gpu.free_pinned, array.ctypes.data)
        return array.view(dtype).reshape(shape)

    def upload_weights(self, bundle: Bundle, names: Iterable[str]) -> dict[str, Buffer]:
        """The named extents and no others, so the per-layer table stays on the host."""
        index = bundle.weight_index()
        layouts = {
            name: ((index[name].nbytes,), np.uint8) for name in sorted(names, key=lambda n: index[n].offset)
        }
        buffers = self.allocate("weights", layouts)
        staging = self._gpu.allocate_pinned(_UPLOAD_BYTES)
        try:
            with (bundle.folder / WEIGHTS).open("rb", buffering=0) as file:
                for name, buffer in buffers.items():
                    for done in range(0, buffer.nbytes, _UPLOAD_BYTES):
                        part, offset = staging[: buffer.nbytes - done], index[name].offset + done
                        if os.preadv(file.fileno(), [part.data], offset) != part.nbytes:
                            raise damaged(bundle.folder, f"{WEIGHTS} ends early")
                        self._gpu.upload(buffer.address + done, part, self._stream)
                        self._gpu.wait(self._stream)
                        if self._gpu.integrated:
                            # The page cache is the GPU's memory too, and would hold the weights twice.
                            os.posix_fadvise(file.fileno(), offset, part.nbytes, os.POSIX_FADV_DONTNEED)
        finally:
            self._gpu.free_pinned(staging.ctypes.data)
        return buffers

    def exhausted(self, purpose: str, nbytes: int | None) -> OutOfMemory:
        held = ", ".join(f"{mebibytes(size)} of {name}" for name, size in self._held.most_common())
        shared = " It shares its memory with the desktop and every program." if self._gpu.integrated else ""
        need = mebibytes(nbytes) if nbytes else "more"
        return OutOfMemory(
            f"{self._gpu} is out of memory: the {purpose} need {need}, and "
            f"{mebibytes(self._gpu.free_bytes())} of {mebibytes(self._gpu.total_bytes)} are free"
            f"{f' after {held}' if held else ''}.{shared} "
            "Rebuild with --quant int4, or with a smaller --max-context or --prefill-chunk."
        )


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
