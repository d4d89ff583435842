import itertools
import threading

import numpy as np
import pytest

from carjax import threads
from carjax.data import prefetch
from carjax.threads import map_ahead
from carjax.training.sampler import Sampler


def test_an_epoch_shows_every_row_and_depends_only_on_the_step():
    rows = np.arange(100, 150)
    order, again = (Sampler(rows, 16, 0, True, None) for _ in range(2))
    epochs = [
        np.concatenate([order.batch(4 * epoch + n)[0] for n in range(4)]) for epoch in range(2)
    ]
    assert set(epochs[0]) == set(epochs[1]) == set(rows)
    assert list(epochs[0]) != list(epochs[1])
    np.testing.assert_array_equal(again.batch(6), order.batch(6))


def test_balanced_sampling_draws_a_rare_class_as_often():
    order = Sampler(np.arange(4000), 4000, 0, False, np.arange(4000) < 40)
    assert (order.batch(0)[0] < 40).mean() == pytest.approx(0.5, abs=0.04)


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda step: 1 // (step - 5), range(9), workers=3))


def test_work_runs_side_by_side_and_comes_back_in_order():
    both_running = threading.Barrier(2, timeout=30)
    assert list(map_ahead(lambda n: both_running.wait() * 0 + n, range(6), workers=2)) == [
        *range(6)
    ]


def test_prefetching_is_capped_in_bytes():
    drawn = itertools.count()
    next(map_ahead(abs, drawn, workers=32, result_bytes=threads.PREFETCH_BYTES // 3))
    assert next(drawn) == 4


@pytest.mark.parametrize("piece_bytes", [1, 40, 1000])
def test_prefetching_in_pieces_gives_whole_batches_in_order(monkeypatch, piece_bytes):
    monkeypatch.setattr(prefetch, "PIECE_BYTES", piece_bytes)
    batches = [np.arange(7), np.arange(7, 14), np.arange(14, 16)]
    loaded = prefetch.prefetch(lambda rows: {"twice": 2 * rows, "none": None}, batches, 3)
    assert [batch["twice"].tolist() for batch in loaded] == [list(2 * rows) for rows in batches]
    assert list(prefetch.prefetch(abs, [])) == []


def test_every_thread_helps_with_a_batch_that_fills_the_memory_cap(monkeypatch):
    monkeypatch.setattr(prefetch, "PIECE_BYTES", 16)
    monkeypatch.setattr(threads, "PREFETCH_BYTES", 64)
    together, asked = threading.Barrier(4, timeout=60), []

    def load(rows):
        if len(rows) > 1:
            asked.extend(rows)
            together.wait() if rows[0] < 8 else None
        return rows.astype(np.int64)

    endless = (np.arange(start, start + 8) for start in itertools.count(0, 8))
    assert next(prefetch.prefetch(load, endless, 4)).tolist() == list(range(8))
    assert len(asked) <= 16
