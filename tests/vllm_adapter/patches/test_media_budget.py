"""Requests wait for the media memory budget without deadlock."""

import asyncio

from groundsteer.vllm_adapter.patches.media_budget import MemoryBudget


def test_requests_for_the_full_capacity_finish_within_twice_the_capacity():
    budget, reserved_totals = MemoryBudget(100), []

    async def run_request():
        with budget.track_request():
            for _ in range(10):
                await budget.reserve_bytes(10)
                reserved_totals.append(sum(budget.bytes_by_request.values()))
                await asyncio.sleep(0)

    async def run_requests():
        await asyncio.wait_for(asyncio.gather(*(run_request() for _ in range(30))), 30)

    asyncio.run(run_requests())
    assert len(reserved_totals) == 300 and max(reserved_totals) <= 200 and not budget.bytes_by_request


def test_fast_decode_bypasses_slow_ones_and_cancellation_releases_bytes():
    budget, admitted = MemoryBudget(100), []

    async def run_request(name, is_slow):
        with budget.track_request():
            await budget.reserve_bytes(40, is_slow)
            admitted.append(name)
            await asyncio.Event().wait()

    async def run_requests():
        tasks = [asyncio.create_task(run_request(name, name != "fast")) for name in ("a", "b", "fast")]
        for task in (tasks[0], tasks[2]):
            await asyncio.sleep(0.01)
            task.cancel()
        await asyncio.sleep(0.01)

    asyncio.run(run_requests())
    assert admitted == ["a", "fast", "b"]
