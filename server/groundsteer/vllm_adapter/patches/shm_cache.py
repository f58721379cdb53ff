"""Lets a preempted request resume under `--mm-processor-cache-type shm`.

The API process may evict an image from shared memory once the workers have read it. vLLM has a resumed
request read it again, which then raises an error that stops the engine. Here each worker keeps what it read.
"""

from weakref import WeakKeyDictionary

from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

_apply_mm_cache = WorkerWrapperBase._apply_mm_cache
# For each worker: request id -> feature index -> the item that was read from shared memory.
_items_by_worker = WeakKeyDictionary[WorkerWrapperBase, dict[str, dict[int, MultiModalKwargsItem | None]]]()


def _read_each_item_once(self: WorkerWrapperBase, scheduler_output: SchedulerOutput) -> None:
    if self.mm_receiver_cache is None:
        return
    items_by_request = _items_by_worker.setdefault(self, {})
    for request_id in scheduler_output.finished_req_ids:
        items_by_request.pop(request_id, None)
    unread = []
    for request in scheduler_output.scheduled_new_reqs:
        items = items_by_request.setdefault(request.req_id, {})
        for index, feature in enumerate(request.mm_features):
            if index in items:
                feature.data = items[index]
            elif feature.data is not None and "address" in feature.data:
                unread.append((items, index, feature))
    _apply_mm_cache(self, scheduler_output)
    for items, index, feature in unread:
        items[index] = feature.data


def patch_worker_cache() -> None:
    """Call this in each worker process."""
    WorkerWrapperBase._apply_mm_cache = _read_each_item_once  # type: ignore[method-assign]
