"""Ordering, limits and cancellation of concurrent jobs."""

import asyncio
import random
from contextlib import closing
from itertools import count

import pytest

from groundsteer.event_loop import REORDER_FACTOR, Job, run_jobs
from tests.servers import wait_until


@pytest.mark.parametrize("seed", range(5))
def test_results_keep_their_order_and_running_jobs_stay_within_the_limits(seed):
    rng, running_sizes = random.Random(seed), []
    max_concurrency, max_bytes = rng.randint(1, 12), rng.randint(0, 300)

    async def return_index(index, size, delay):
        assert len(running_sizes) < max_concurrency and sum(running_sizes) <= max_bytes
        running_sizes.append(size)
        await asyncio.sleep(delay)
        running_sizes.remove(size)
        return index

    sizes = [rng.randint(0, 100) for _ in range(60)]
    jobs = (Job(return_index(index, size, rng.random() / 300), size) for index, size in enumerate(sizes))
    assert list(run_jobs(jobs, max_concurrency, max_bytes)) == list(range(60))


def test_a_slow_job_is_overtaken_by_a_bounded_number_of_others():
    indices = count()
    jobs = (Job(asyncio.sleep(0 if index else 0.3)) for index in indices)
    with closing(run_jobs(jobs, max_concurrency=2)) as results:
        next(results)
    assert 2 < next(indices) <= 2 * REORDER_FACTOR


def test_an_error_cancels_the_other_jobs():
    cancelled_indices = []

    async def fail_or_wait(index):
        try:
            await asyncio.sleep(60 if index else 0.05)
        except asyncio.CancelledError:
            cancelled_indices.append(index)
            raise
        raise KeyError(index)

    with pytest.raises(KeyError):
        list(run_jobs((Job(fail_or_wait(index)) for index in range(3)), max_concurrency=8))
    wait_until(lambda: sorted(cancelled_indices) == [1, 2])
