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


@given(layouts, st.integers(1, 500), st.booleans())
def test_buckets_hold_whole_parameters_and_messages_tile_them(layout, size, rows_apart):
    layout = Layout(layout.specs, size, rows_apart)
    assert [i for bucket in layout.buckets for i in bucket.param_indices] == list(layout.segments)
    assert layout.segments.keys() | layout.sparse.keys() == layout.spec_by_index.keys()
    for start, stop, indices in layout.buckets:
        assert start == layout.segments[indices[0]].start
        assert layout.segments[indices[-1]].end <= stop
    edges = [0, *(message.stop for message in layout.messages)]
    assert edges == [*(message.start for message in layout.messages), layout.length]
    for number, start, stop in layout.messages:
        assert layout.buckets[number].start <= start < stop <= layout.buckets[number].stop
        assert stop - start <= 1.5 * size + 1


@given(st.integers(1, 10**9), st.integers(1, 1000), st.integers(1, 9))
def test_a_table_is_split_evenly_into_keys_that_fit(rows, width, servers):
    shards = placement.split_rows(rows, width, servers)
    assert [0, *(s.stop for s in shards)] == [*(s.start for s in shards), rows]
    sizes = [shard.stop - shard.start for shard in shards]
    assert 0 < min(sizes) >= max(sizes) - 1 and max(sizes) * (4 * width + 12) <= 2**31
    assert len({shard.server for shard in shards}) == min(servers, rows)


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
