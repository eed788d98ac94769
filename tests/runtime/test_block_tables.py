import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

from maxtext_vllm.runtime.kv_cache.block_tables import BlockTables
from maxtext_vllm.sharding import serving_mesh

ROWS, WIDTH, CAPACITY = 3, 8, 6
PAGES = st.lists(st.integers(0, 99), max_size=3)
CHANGE = st.tuples(st.integers(0, 4), st.sampled_from(["grow", "rewrite", "replace"]), PAGES)


def new_tables():
    return BlockTables(ROWS, WIDTH, NamedSharding(serving_mesh(), PartitionSpec()))


def step(tables, sequences):
    """Gives the sequences' rows, how many updates were sent, and whether the table was."""
    rows, (*places, pages) = tables.assign(sequences, CAPACITY)
    taken = tables.take()
    table = np.array(taken)
    kept = places[0] < ROWS
    table[places[0][kept], places[1][kept]] = pages[kept]
    tables.give_back(table)
    return table[rows], kept.sum(), isinstance(taken, jax.Array)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.lists(CHANGE, max_size=ROWS), st.booleans()), max_size=12))
def test_the_rows_are_right_whatever_happens_to_the_lists_or_the_step(steps):
    tables = new_tables()
    sequences = [[] for _ in range(5)]
    for changes, interrupted in steps:
        for index, kind, pages in changes:
            if kind == "replace":
                sequences[index] = pages
            else:
                kept = sequences[index] if kind == "grow" else sequences[index][:-1]
                sequences[index][:] = (kept + pages)[:WIDTH]
        running = [sequences[index] for index, _, _ in changes]
        if interrupted:
            tables.assign(running, CAPACITY)
            continue
        for row, pages in zip(step(tables, running)[0], running, strict=True):
            assert row[: len(pages)].tolist() == pages


def test_the_device_is_sent_only_new_pages():
    tables = new_tables()
    first, second = [1, 2], [3]
    assert step(tables, [first, second])[1:] == (3, True)
    assert step(tables, [second, first])[1:] == (0, False)
    second.append(4)
    assert step(tables, [second])[1:] == (1, False)
