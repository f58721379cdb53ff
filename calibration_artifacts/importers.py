"""Reads steering vectors in other projects' formats. Layer indices start at 0 throughout groundsteer."""

import pickle
import re
from pathlib import Path

import torch
from torch import Tensor

from calibration_artifacts.profile import ModelInfo, ProfileError


def _validate_vector(path: Path, name: str, vector: object, model: ModelInfo) -> Tensor:
    """Return `vector` as float32 [hidden_size], or raise ProfileError."""
    if (
        not isinstance(vector, Tensor)
        or not vector.is_floating_point()
        or vector.numel() != model.hidden_size
    ):
        actual_type = (
            f"{vector.dtype} {list(vector.shape)}" if isinstance(vector, Tensor) else type(vector).__name__
        )
        raise ProfileError(
            f"{path}: {name} is {actual_type}, but {model.name} needs {model.hidden_size} "
            "floating-point values"
        )
    if not vector.isfinite().all():
        raise ProfileError(f"{path}: {name} has values that are not finite")
    return vector.detach().float().flatten()


def read_revis(path: Path, model: ModelInfo) -> Tensor:
    """Return the vectors of a REVIS file, [num_layers, hidden_size].

    The file's key 0 is the embedding output, so key `l + 1` holds layer `l`.
    """
    try:
        entries = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError, ValueError):
        raise ProfileError(
            f"{path} is neither GGUF nor a weights-only PyTorch file; no code in it was run"
        ) from None
    try:
        vectors = {int(key): entry["visual"] for key, entry in entries.items()}
    except (AttributeError, KeyError, IndexError, TypeError, ValueError):
        raise ProfileError(
            f'{path} is not a REVIS file, which maps each index to {{"visual": tensor}}'
        ) from None
    if vectors.keys() - {0} != set(range(1, model.num_layers + 1)):
        raise ProfileError(
            f"{path} has {len(vectors.keys() - {0})} layers, but {model.name} has {model.num_layers}"
        )
    return torch.stack(
        [_validate_vector(path, f"key {key}", vectors[key], model) for key in range(1, model.num_layers + 1)]
    )


def is_gguf(path: Path) -> bool:
    """Return whether the file starts with the GGUF magic number."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_gguf(path: Path, model: ModelInfo) -> dict[int, Tensor]:
    """Return a GGUF control vector's directions by layer, each [hidden_size].

    Both repeng and llama.cpp add `direction.N` to the output of layer N.
    """
    import gguf

    try:
        tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name.startswith("direction.")]
        arrays = {
            tensor.name: tensor.data
            if tensor.data.dtype.kind == "f"
            else gguf.dequantize(tensor.data, tensor.tensor_type)
            for tensor in tensors
        }
    except (ValueError, IndexError, KeyError, NotImplementedError) as error:
        raise ProfileError(f"{path} is a corrupt GGUF file: {error}") from None
    directions = {}
    for name, array in arrays.items():
        match = re.fullmatch(r"direction\.(\d+)", name)
        if not match or int(match[1]) >= model.num_layers:
            raise ProfileError(
                f"{path}: {name} is not one of {model.name}'s layers, 0 to {model.num_layers - 1}"
            )
        directions[int(match[1])] = _validate_vector(path, name, torch.tensor(array), model)
    if not any(direction.any() for direction in directions.values()):
        raise ProfileError(f"{path} is not a control vector: it has no `direction.N` tensor, or only zeros")
    return directions
