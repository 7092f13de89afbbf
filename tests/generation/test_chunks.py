from hypothesis import given
from hypothesis import strategies as st

from dsv3.generation.batch import chunks


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 40))
def test_chunks_cover_each_prompt_once_in_order_within_their_size(lengths, size):
    read = [0] * len(lengths)
    for rows, start, stop in chunks(lengths, size):
        assert set(read[rows]) == {start} and len(read[rows]) * (stop - start) <= size
        assert start < min(lengths[rows])
        read[rows] = [stop] * len(read[rows])
    assert all(done >= length for done, length in zip(read, lengths, strict=True))
