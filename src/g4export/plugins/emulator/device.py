"""Runs launch plans on the emulated machine, in memory that NumPy owns."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from g4export.errors import TargetError
from g4export.plugins.cuda.launch import (
    MAX_SHARED_BYTES,
    SOURCE_FOLDER,
    USE_COUNTS,
    WARP,
    Addresses,
    Launch,
    Plan,
)
from g4export.plugins.emulator.compiler import load_kernel, load_machine

_SECTOR_BYTES = 32
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MACHINE_LOCK = threading.Lock()  # a process has one machine


class KernelFault(TargetError):
    """A kernel did what would crash a GPU, or make its results a matter of luck."""


@dataclass(frozen=True)
class Reads:
    """Bytes that a plan read from one buffer."""

    distinct: int  # in whole 32-byte sectors
    loaded: int  # sectors, once for each block that loads them
    copied: int  # by 16-byte asynchronous copies, every time


class _Buffer(ctypes.Structure):
    """Buffer of machine/machine.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
        ("readers", ctypes.c_void_p),
        ("loaded_bytes", ctypes.c_uint64),
        ("copied_bytes", ctypes.c_uint64),
    )


class _Launch(ctypes.Structure):
    """Launch of machine/machine.h."""

    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("arguments", ctypes.POINTER(ctypes.c_uint64)),
        ("argument_kinds", ctypes.c_char_p),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_int),
    )


def execute(
    plan: Plan,
    operands: Mapping[str, np.ndarray],
    outputs: Sequence[np.ndarray],
    *,
    count_reads: bool = False,
) -> dict[str, Reads]:
    """Runs the plan on contiguous, aligned arrays. Kernels may write to no operand but a cache or counts.

    With `count_reads`, returns what was read from each operand, "output N" and "workspace".
    """
    workspace = np.full(plan.workspace_bytes, 0xFF, np.uint8)  # NaN in every float type
    written = {"workspace": workspace, **{f"output {index}": y for index, y in enumerate(outputs)}}
    arrays = {**operands, **written}
    buffers = (_Buffer * len(arrays))()
    readers = {}
    for buffer, (name, array) in zip(buffers, arrays.items(), strict=True):
        buffer.name, buffer.start, buffer.size = name.encode(), array.ctypes.data, array.nbytes
        buffer.writable = array.flags.writeable and (name in written or name in ("cache", USE_COUNTS.name))
        if count_reads:
            readers[name] = np.zeros(array.nbytes // _SECTOR_BYTES + 1, np.uint32)
            buffer.readers = readers[name].ctypes.data

    addresses = Addresses(
        {name: array.ctypes.data for name, array in operands.items()},
        [y.ctypes.data for y in outputs],
        workspace.ctypes.data,
    )
    for launch in plan.launches:
        _run_launch(launch, addresses, buffers)
    return {
        name: Reads(_SECTOR_BYTES * int(np.count_nonzero(sectors)), buffer.loaded_bytes, buffer.copied_bytes)
        for buffer, (name, sectors) in zip(buffers, readers.items(), strict=False)
    }


def check_limits(launch: Launch) -> None:
    """Refuses what the CUDA driver would."""
    grid_fits = all(0 < size <= most for size, most in zip(launch.grid, _MAX_GRID, strict=True))
    threads_fit = launch.threads in range(WARP, 1024 + 1, WARP)
    if not (grid_fits and threads_fit and launch.shared_bytes <= MAX_SHARED_BYTES):
        raise KernelFault(
            f"No GPU launches {launch.kernel} with a grid of {launch.grid}, {launch.threads} threads and "
            f"{launch.shared_bytes} bytes of shared memory."
        )


def _run_launch(launch: Launch, addresses: Addresses, buffers: ctypes.Array[_Buffer]) -> None:
    check_limits(launch)
    kinds = "".join({int: "i", float: "f"}.get(type(argument), "p") for argument in launch.arguments)
    words = (ctypes.c_uint64 * len(kinds))(*map(addresses.word, launch.arguments))
    with _MACHINE_LOCK:
        entry = ctypes.cast(load_kernel(launch.kernel, SOURCE_FOLDER).run_thread, ctypes.c_void_p)
        shape = (launch.grid, launch.threads, launch.shared_bytes)
        run_launch = load_machine().run_launch
        run_launch.restype = ctypes.c_char_p
        fault = run_launch(ctypes.byref(_Launch(entry, *shape, words, kinds.encode(), buffers, len(buffers))))
    if fault:
        raise KernelFault(f"{launch.kernel} failed in {fault.decode()}.")
