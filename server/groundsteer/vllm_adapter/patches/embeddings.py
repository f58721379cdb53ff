"""Rejects embeddings that are not finite, or that decompress to more bytes than the request contained."""

from io import BytesIO
from zipfile import ZipFile

import torch
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import image, video
from vllm.utils import serial_utils, sparse_utils

_check_archive_size, _to_dense = sparse_utils.check_torch_archive_size, sparse_utils.safe_to_dense


def _require_finite(tensor: torch.Tensor, parameter: str | None = None) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise VLLMValidationError(
            "Embeddings must be finite; these hold NaN or infinity.", parameter=parameter
        )
    return tensor


def _create_compression_error(parameter: str) -> VLLMValidationError:
    message = "Send embeddings in full, as `torch.save(tensor.to_dense().contiguous(), file)` writes them."
    return VLLMValidationError(message, parameter=parameter)


def _check_uncompressed(payload: bytes, *, parameter: str) -> None:
    _check_archive_size(payload, parameter=parameter)
    if payload.startswith(b"PK\3\4"):
        with ZipFile(BytesIO(payload)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > len(payload):
                raise _create_compression_error(parameter)


def _validate_dense_tensor(tensor: object, *, parameter: str) -> torch.Tensor:
    if isinstance(tensor, torch.Tensor) and (
        tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes()
    ):
        raise _create_compression_error(parameter)
    return _require_finite(_to_dense(tensor, parameter=parameter), parameter)


def patch_embedding_validation() -> None:
    """Wrap the functions that deserialize every type of embedding, on a thread, for every route."""
    sparse_utils.check_torch_archive_size, sparse_utils.safe_to_dense = (
        _check_uncompressed,
        _validate_dense_tensor,
    )
    for module in (image, video):
        vars(module)["numpy2tensor"] = lambda array: _require_finite(serial_utils.numpy2tensor(array))
