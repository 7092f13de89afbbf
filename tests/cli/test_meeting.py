"""After a restart, torchrun's store still holds what the dead ranks wrote."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from dsv3.parallel.launch import this_attempt


def meet(store, order):
    with ThreadPoolExecutor(3) as pool:
        names = []
        for rank in order:
            names.append(pool.submit(this_attempt, store, rank, 3, timedelta(seconds=60)))
            time.sleep(0.05)
        return {name.result() for name in names}


def test_ranks_that_start_before_rank_zero_do_not_join_an_earlier_attempt():
    store = dist.HashStore()
    (first,), (second,) = meet(store, [0, 1, 2]), meet(store, [2, 1, 0])
    store.set("dsv3/roll", "a roll that was never closed")
    (third,) = meet(store, [1, 0, 2])
    assert len({first, second, third}) == 3


def test_a_rank_whose_peers_never_start_gives_up():
    (store := dist.HashStore()).set("dsv3/roll", "old")
    with pytest.raises(RuntimeError, match="waiting for all 3 ranks"):
        this_attempt(store, 1, 3, timedelta(seconds=0.2))
