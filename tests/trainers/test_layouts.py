"""Flat layouts, and their placement on the servers."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hvdgluon.tensors.layout import Layout, TensorSpec
from kvstore import placement

shapes = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)
layouts = st.lists(st.tuples(shapes, st.booleans()), min_size=1, max_size=8).map(
    lambda items: Layout(
        TensorSpec(n, shape, "float32", sparse) for n, (shape, sparse) in enumerate(items)
    )
)


@given(layouts, st.sets(st.integers(0, 7)))
def test_runs_cover_the_chosen_values_and_no_others(layout, chosen):
    flat = np.zeros(layout.length)
    for number, segment in layout.segments.items():
        flat[segment.start : segment.end] = np.nan
        if number in chosen:
            segment.values(flat)[:] = 1
    covered = sum(flat[start:stop].sum() for start, stop in layout.runs(chosen))
    assert covered == sum(spec.size for spec in layout.specs if spec.param_index in chosen)


@given(layouts, st.integers(1, 500))
def test_buckets_tile_the_buffer(layout, limit):
    starts, stops = zip(*layout.buckets(limit), strict=True)
    assert [0, *stops] == [*starts, layout.length]
    assert all(0 < stop - start <= limit for start, stop in layout.buckets(limit))


@given(st.integers(40, 5000) | st.integers(40, 10**8), st.integers(1, 40), st.floats(1e5, 1e11))
def test_chunks_are_equal_bounded_and_evenly_spread(length, servers, link):
    chunks = placement.equal_chunks(length, range(servers), placement.chunk_size(link))
    assert [0, *(c.stop for c in chunks)] == [*(c.start for c in chunks), length]
    sizes = [chunk.stop - chunk.start for chunk in chunks]
    assert min(sizes) > 0 and max(sizes) <= min(min(sizes) + 1, placement.MAX_CHUNK)
    each = len(chunks) // servers
    assert Counter(c.server for c in chunks) == dict.fromkeys(range(servers), each)


@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 6))
def test_whole_tensors_differ_in_load_by_at_most_one_tensor(sizes, servers):
    loads = np.bincount(placement.balance(sizes, servers), sizes, minlength=servers)
    assert loads.max() - loads.min() <= max(sizes)


@given(st.integers(1, 64), st.lists(st.integers(0, 63), max_size=50))
def test_keys_are_distinct_and_land_where_asked(servers, wanted):
    keys = placement.Keys(servers)
    taken = [keys.take(server % servers) for server in wanted]
    assert len(set(taken)) == len(taken)
    assert [key * 9973 % servers for key in taken] == [server % servers for server in wanted]
