"""Each sequence's page numbers. They stay on the device, which is sent only what has changed."""

import collections
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from maxtext_vllm.utils.placement import moved


class BlockTables:
    """A row for each of the sequences that ran last, and the host's copy of the rows.

    A sequence is known again by the identity of its list of pages. That is only a hint: the row is
    always compared with the list, so a front end has nothing to register or release.
    """

    def __init__(self, rows: int, width: int, sharding: NamedSharding) -> None:
        self.shape = rows, width
        self._sharding = sharding
        self._host = np.zeros(self.shape, np.int32)
        self._held: list[list[int]] = [[] for _ in range(rows)]
        # The least recently used comes first. No list has a negative identity.
        self._rows = collections.OrderedDict((~row, row) for row in range(rows))
        # Or an identity would be reused at another time on each host, and their rows would differ.
        self._kept_alive: dict[int, list[int]] = {}
        self._device: jax.Array | None = None
        self._updates_pending = False

    def assign(self, sequences: Sequence[list[int]], capacity: int) -> tuple[list[int], np.ndarray]:
        """Returns each sequence's row, and the updates to apply to the table that `take` gives.

        An update is a column of (row, place, page). If more than `capacity` are needed, or earlier
        ones were never applied, `take` sends a whole new table.
        """
        if self._updates_pending:
            self._device = None
        self._updates_pending = bool(sequences)
        rows = list(map(self._row, sequences))
        updates = np.full((3, capacity), self.shape[0], np.int32)  # Out of range, and so dropped.
        count = 0
        for row, pages in zip(rows, sequences, strict=True):
            if pages == self._held[row]:
                continue
            first, new = self._write(row, pages)
            if count + len(new) <= capacity:
                part = updates[:, count : count + len(new)]
                part[0] = row
                part[1] = np.arange(first, first + len(new))
                part[2] = new
            count += len(new)
        if count > capacity:
            self._device = None
        return rows, updates

    def take(self) -> jax.Array:
        """Returns the device's table, to be donated to the program that updates it."""
        table = self._device
        self._device = None
        if table is None:  # On a CPU the device may use the very buffer that it is given.
            return moved(self._host.copy(), self._sharding)
        return table

    def give_back(self, table: jax.Array) -> None:
        self._device = table
        self._updates_pending = False

    def _row(self, pages: list[int]) -> int:
        key = id(pages)
        row = self._rows.pop(key) if key in self._rows else self._rows.popitem(last=False)[1]
        self._rows[key] = row
        self._kept_alive[row] = pages
        return row

    def _write(self, row: int, pages: list[int]) -> tuple[int, list[int]]:
        held = self._held[row]
        first = len(held) if pages[: len(held)] == held else 0
        new = pages[first : self.shape[1]]
        self._held[row] = []  # Or an interrupt could leave it claiming what the row does not hold.
        self._host[row, first : first + len(new)] = new
        self._held[row] = list(pages)
        return first, new
