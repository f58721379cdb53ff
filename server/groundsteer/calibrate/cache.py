"""An on-disk cache of generation results, so that an interrupted calibration resumes."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from groundsteer.vllm_adapter.offline_engine import GenerationRequest


class ResultCache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def get_or_compute[Result](self, key: object, compute: Callable[[], Result]) -> Result:
        """Return the result for `repr(key)`, memory-mapped. It may hold only tensors and built-in types."""
        path = self.directory / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.pt"
        if not path.exists():
            partial_path = path.with_suffix(".part")
            torch.save(compute(), partial_path)
            partial_path.replace(path)
        return torch.load(path, weights_only=True, mmap=True)


@cache
def _hash_file(path: Path, mtime_ns: int) -> str:
    """`mtime_ns` is only part of the memoization key."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def fingerprint_requests(requests: list[GenerationRequest]) -> list[object]:
    """Return a cache key that identifies each image by its content, so that its directory may move."""
    return [
        (
            request.image_path and _hash_file(request.image_path, request.image_path.stat().st_mtime_ns),
            request.seed,
            request._replace(image_path=None),
        )
        for request in requests
    ]
