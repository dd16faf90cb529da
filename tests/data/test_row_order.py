import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ftpipe.data.row_order import Order, held_out_rows, size_by_position

NONE = np.empty(0, np.int64)


@settings(deadline=None, max_examples=60)
@given(
    sources=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 5)), min_size=1, max_size=4),
    weighted=st.booleans(),
    seed=st.none() | st.integers(0, 99),
    data=st.data(),
)
def test_an_epoch_has_every_training_row_and_any_part_of_it_stands_alone(sources, weighted, seed, data):
    sizes, weights = zip(*sources, strict=True)
    held = held_out_rows(sum(sizes), data.draw(st.integers(0, sum(sizes) - 1)))
    order = Order(sizes, weights if weighted else None, held, seed)
    epoch = order.rows(0, len(order)).tolist()
    assert set(epoch) == set(range(sum(sizes))) - set(held.tolist())
    assert weighted or len(epoch) == len(set(epoch))
    start, stop = sorted(data.draw(st.tuples(st.integers(0, len(epoch)), st.integers(0, len(epoch) + 5))))
    assert order.rows(start, stop).tolist() == epoch[start:stop]


def test_zero_is_a_seed_and_none_is_file_order():
    plain, zero, one = (Order([50], None, NONE, seed).rows(0, 50).tolist() for seed in (None, 0, 1))
    assert plain == list(range(50)) and zero != plain and zero != one


def test_a_billion_rows_need_no_array_of_that_size():
    rows = Order([10**9], None, held_out_rows(10**9, 64), 0).rows(0, 240)
    assert len(set(rows.tolist())) == 240 and rows.max() > 9 * 10**8


def test_an_automatic_hold_out_leaves_enough_to_train_on():
    assert [size_by_position([rows], is_stream=False) for rows in (1, 19, 20, 100, 10**6)] == [0, 0, 2, 10, 64]
