"""A bundle's banks of experts, and the room that a memory limit leaves for them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from g4export.bundle.reader import Bundle
from g4export.bundle.weights import ALIGNMENT
from g4export.config import EXPERT_PROJECTIONS
from g4export.errors import OptionError
from g4export.plugins.cuda.launch import round_up
from g4export.runtime.backends.base import snapshot_room
from g4export.units import size_option

TABLE = ".table"  # after its bank's name
TABLE_ROW_BYTES = 8 * len(EXPERT_PROJECTIONS)
COUNT_BYTES = 4


class Banks:
    """Experts are numbered through all the banks. Each one's matrices lie together, and move together."""

    def __init__(self, bundle: Bundle, weights: Collection[str]) -> None:
        """`weights` names the extents that the graphs take."""
        self.bundle, self.index, self._weights = bundle, bundle.weight_index(), weights
        names = sorted(name.removesuffix(TABLE) for name in weights if name.endswith(TABLE))
        self.experts: dict[str, range] = {}
        self.table_offsets: dict[str, int] = {}  # in a block of all the tables
        self.table_bytes = 0
        offsets: list[list[int]] = []
        ends: list[int] = []
        for bank in names:
            table = self.index[bank + TABLE]
            count = table.nbytes // TABLE_ROW_BYTES
            self.experts[bank] = range(len(ends), len(ends) + count)
            self.table_offsets[bank] = self.table_bytes
            self.table_bytes += _aligned([table.nbytes])
            for expert in range(count):
                matrices = [self.index[f"{bank}.{expert}.{name}"] for name in EXPERT_PROJECTIONS]
                offsets.append([matrix.offset for matrix in matrices])
                ends.append(matrices[-1].offset + matrices[-1].nbytes)
        in_file = np.array(offsets, np.int64).reshape(-1, len(EXPERT_PROJECTIONS))
        self.starts = in_file[:, 0]
        self.matrix_offsets = in_file - in_file[:, :1]  # from their expert's start
        self.lengths = np.array(ends, np.int64) - self.starts
        self.sizes = (self.lengths + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT  # of their slots
        self.header_bytes = self.table_bytes + _aligned([COUNT_BYTES * len(ends)])  # with the use counts
        self.other_weights = {name for name in weights if name.removesuffix(TABLE) not in self.experts}

    def room(self, limit: int, other_bytes: int) -> int | None:
        """Bytes for experts, or None if they all fit. `other_bytes` is all but weights and snapshots."""
        count, ring_bytes = snapshot_room(self.bundle.manifest)
        fixed = other_bytes + count * ring_bytes
        if fixed + _aligned(self.index[name].nbytes for name in self._weights) <= limit:
            return None
        least = fixed + _aligned(self.index[name].nbytes for name in self.other_weights)
        least += self.header_bytes
        if limit < least:
            why = "with every expert on the host" if self.experts else "and has no experts to offload"
            raise OptionError(
                f"The memory limit is {size_option(limit, up=False)}, but this bundle needs "
                f"{size_option(least, up=True)} {why}. Raise the limit, or rebuild with --quant int4 "
                "or a smaller --max-context."
            )
        return limit - least


def _aligned(sizes: Iterable[int]) -> int:
    return sum(round_up(size, ALIGNMENT) for size in sizes)
