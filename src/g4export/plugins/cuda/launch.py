"""What a launch plan is made of. A plan names memory symbolically, so it holds for any addresses."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SOURCE_FOLDER = Path(__file__).parent / "kernels"
# Every operand, output and workspace must start on a multiple of this.
ALIGNMENT = 16
# The most dynamic shared memory that a plan asks for: a block's limit on sm_86, sm_89 and sm_120.
MAX_SHARED_BYTES = 99 * 1024
OLDEST_ARCH = 80  # the first with `cp.async` and the `mma` that the kernels use
WARP = 32
# Steps of up to this many tokens give each token the same bits.
DECODE_TOKENS = 8
_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True, order=True)
class Kernel:
    """The function `name` in kernels/<name>.cu, compiled with these macros."""

    name: str
    defines: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, name: str, **defines: int) -> Kernel:
        return cls(name, tuple(sorted((macro, int(value)) for macro, value in defines.items())))

    @property
    def path(self) -> Path:
        return SOURCE_FOLDER / f"{self.name}.cu"

    @property
    def flags(self) -> list[str]:
        return [f"-D{macro}={value}" for macro, value in self.defines]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{macro}={value}' for macro, value in self.defines)})"


@dataclass(frozen=True)
class Operand:
    name: str  # one of the op's `operands`


@dataclass(frozen=True)
class Extra:
    """Memory that a runtime may give beside the op's operands. The pointer is null if it does not."""

    name: str


USE_COUNTS = Extra("use_counts")  # uint32 [experts], to which QuantMoE adds the tokens that chose each


@dataclass(frozen=True)
class Output:
    index: int


@dataclass(frozen=True)
class Scratch:
    offset: int  # in bytes from the start of the workspace


Pointer = Operand | Extra | Output | Scratch | None
Argument = Pointer | int | float  # numbers are passed as int32 and float32


@dataclass(frozen=True)
class Addresses:
    """Where one call's memory is."""

    operands: Mapping[str, int]
    outputs: Sequence[int]
    workspace: int

    def word(self, argument: Argument) -> int:
        """An argument as an unsigned 64-bit word. A 32-bit value is its low half."""
        match argument:
            case Operand(name):
                return self.operands[name]
            case Extra(name):
                return self.operands.get(name, 0)
            case Output(index):
                return self.outputs[index]
            case Scratch(offset):
                return self.workspace + offset
            case None:
                return 0
        return int.from_bytes(struct.pack("<f" if isinstance(argument, float) else "<i", argument), "little")


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int  # dynamic shared memory
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Plan:
    """Launches to make in order on one stream. The workspace may hold anything beforehand."""

    launches: tuple[Launch, ...] = ()
    workspace_bytes: int = 0

    @property
    def kernels(self) -> set[Kernel]:
        return {launch.kernel for launch in self.launches}


class Workspace:
    """Lays out a plan's scratch buffers."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> Scratch:
        buffer = Scratch(self.nbytes)
        self.nbytes += round_up(nbytes, _SCRATCH_ALIGNMENT)
        return buffer


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
