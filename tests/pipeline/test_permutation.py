import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ftpipe.pipeline.seeded_shuffle import permuted


@settings(deadline=None, max_examples=50)
@given(size=st.integers(1, 3000), seed=st.integers(0, 2**63 - 1), start=st.integers(0, 3000))
def test_it_is_a_permutation_whose_parts_stand_alone(size, seed, start):
    whole = permuted(np.arange(size), size, seed)
    assert sorted(whole) == list(range(size))
    assert permuted(np.arange(start, size), size, seed).tolist() == whole[start:].tolist()


def test_the_first_rows_come_from_all_over_a_huge_range():
    tenths = np.bincount(permuted(np.arange(5000), 10**12, 0) // 10**11)
    assert len(tenths) == 10 and tenths.min() > 420 and tenths.max() < 580
