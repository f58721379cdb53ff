"""The profile format: one safetensors file with the tensors and metadata fitted for one model."""

import hashlib
import json
import operator
import os
import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final, Literal, NamedTuple, Self

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import ConfigDict, Field, Strict, ValidationError
from torch import Tensor

from calibration_artifacts.combiners import Combiner, SpanKind
from calibration_artifacts.errors import UserError
from calibration_artifacts.settings import (
    Alpha,
    ByMethod,
    Cosine,
    GateSettings,
    Lambda,
    Methods,
    MgapSettings,
    Retries,
    StrictModel,
    UnitInterval,
    create_method_model,
)
from steering_kernels.layout import MAX_RERANKING_RULES
from steering_kernels.methods import ABSENT, CLAIM, GATES, METHODS, RERANKING_METHODS, Action, select_methods

SHIPPED_PROFILE_DIRECTORY = Path(__file__).parent / "profiles"
FORMAT_VERSION: Final = 4
# Far above any real steering vector, and small enough that (10 * value)² is finite in float32.
MAX_ABS_VALUE = 1e8
# A linear probe's risk is its log-odds times RISK_SCALE, which keeps it in the cosine range [-1, 1].
RISK_SCALE = 0.08
# The suffixes of a profile's tensor names, in the order of the fields of `Rules`.
RULE_TENSOR_KEYS = ("gates", "offsets", "pushes")


class ProfileError(UserError):
    """A profile or vector file is invalid or incompatible. `reason` is the message without `source`."""

    def __init__(self, reason: str, source: Path | str | None = None) -> None:
        super().__init__(f"Cannot use profile {source}: {reason}" if source else reason)
        self.reason = reason


class ModelInfo(StrictModel):
    model_config = ConfigDict(validate_by_name=True)

    name: str
    revision: str | None = None
    hidden_size: int = Field(ge=1, validation_alias="width", serialization_alias="width")
    num_layers: int = Field(ge=1, validation_alias="depth", serialization_alias="depth")
    preprocessing: dict[str, object] = {}


class MgapInfo(StrictModel):
    alpha: Alpha = 1.0
    lambda_: Lambda = Field(1.0, alias="lambda")
    rank: int = Field(ge=1)


class GateInfo(StrictModel):
    alpha: Alpha = 1.0
    threshold: Cosine
    # The risk scores of generated tokens, at evenly spaced quantiles from 0 to 1.
    quantiles: list[Cosine] = []

    def get_threshold(self, quantile: float) -> float:
        """Return the risk at `quantile` (0 to 1), interpolated linearly between the stored quantiles."""
        return float(np.interp(quantile, np.linspace(0, 1, len(self.quantiles)), self.quantiles))


class VectorInfo(StrictModel):
    alpha: Alpha = 1.0


class RetractInfo(StrictModel):
    threshold: UnitInterval = 0.5
    retries: Retries = 8


if TYPE_CHECKING:
    MethodDefaults = ByMethod
else:
    MethodDefaults = create_method_model(
        "MethodDefaults",
        {
            Action.GATED_ADD: GateInfo,
            Action.RERANK: GateInfo,
            Action.CONSTANT_ADD: VectorInfo,
            Action.PROJECT: MgapInfo,
            Action.RETRACT: RetractInfo,
        },
    )


class Metadata(MethodDefaults):
    # Version 2 added hindsight. Version 3 added claims and retract. Version 4 added combiners.
    format_version: Literal[1, 2, 3, 4] = FORMAT_VERSION
    model: ModelInfo
    recommendation: Methods = Methods()
    expected_rates: dict[str, UnitInterval] = {}
    combiners: dict[Annotated[SpanKind, Strict(False)], list[Combiner]] = Field(
        default={}, exclude_if=operator.not_
    )
    evidence: dict[str, object] = {}

    @property
    def methods(self) -> list[str]:
        return list(self.get_enabled())


class Rules(NamedTuple):
    """One method's rules at one layer.

    A rule's risk is the minimum of `gate · h / ‖h‖ + offset` over its conditions.
    """

    condition_weights: Tensor  # [num_rules, num_conditions, hidden_size]
    offsets: Tensor  # [num_rules, num_conditions]
    steering_vectors: Tensor  # [num_rules, hidden_size]

    @classmethod
    def from_revis_vector(cls, vector: Tensor) -> Self:
        """Create one rule that adds `vector` [hidden_size], with risk `-cos(h, vector)`."""
        return cls((-vector / vector.norm())[None, None], torch.zeros(1, 1), vector[None])

    @classmethod
    def from_control_vector(cls, vector: Tensor) -> Self:
        """Create one rule that adds `vector` [hidden_size], with a constant risk of 1."""
        return cls(torch.zeros(1, 1, len(vector)), torch.ones(1, 1), vector[None])


class UnsupportedSetting(NamedTuple):
    """A setting that a profile does not support, and the error message for it."""

    setting: str
    reason: str


@dataclass(frozen=True)
class Profile:
    """A model's steering tensors and metadata. Construction raises ProfileError if they disagree."""

    metadata: Metadata
    basis: Tensor | None = None  # MGAP's Vᵀ: [stored_rank, hidden_size]
    rules: dict[tuple[str, int], Rules] = field(default_factory=dict)  # by method and layer

    def __post_init__(self) -> None:
        metadata, model = self.metadata, self.metadata.model
        gate_names = {method for method, _ in self.rules}
        if (CLAIM in gate_names) != (ABSENT in gate_names):
            raise ProfileError(f"it must have both {CLAIM} and {ABSENT} tensors, or neither")
        stored_methods = gate_names & METHODS.keys()
        stored_methods |= select_methods(Action.PROJECT) if self.basis is not None else set()
        stored_methods |= select_methods(Action.RETRACT) if CLAIM in gate_names else set()
        if stored_methods != set(metadata.methods) or not stored_methods:
            raise ProfileError(
                f"its metadata lists {metadata.methods}, but it has tensors for {sorted(stored_methods)}"
            )
        if missing := metadata.recommendation.get_enabled().keys() - stored_methods:
            raise ProfileError(f"it recommends {sorted(missing)}, for which it has no tensors")
        for name, tensor in self.get_tensors().items():
            if not tensor.numel() or not (tensor.abs() <= MAX_ABS_VALUE).all():
                raise ProfileError(
                    f"{name} is empty, or has values that are not finite or exceed ±{MAX_ABS_VALUE:g}"
                )
        for (method, layer), (gates, offsets, steering_vectors) in self.rules.items():
            if method not in GATES or not 0 <= layer < model.num_layers:
                raise ProfileError(
                    f"{method} at layer {layer} is invalid for a model with {model.num_layers} layers"
                )
            expected_shapes = (*offsets.shape, model.hidden_size), (*offsets.shape[:1], model.hidden_size)
            if offsets.ndim != 2 or (gates.shape, steering_vectors.shape) != expected_shapes:
                raise ProfileError(
                    f"the {method} tensors at layer {layer} do not match hidden size {model.hidden_size}"
                )
        if len(self.get_reranking_vectors()) > MAX_RERANKING_RULES:
            raise ProfileError(
                f"it has more than {MAX_RERANKING_RULES} rules for {', '.join(RERANKING_METHODS)}"
            )
        if self.basis is not None:
            rank = metadata.get_enabled()["mgap"].rank
            if self.basis.shape[1:] != (model.hidden_size,) or rank > len(self.basis):
                raise ProfileError(
                    f"mgap.basis does not match hidden size {model.hidden_size} and rank {rank}"
                )
            if not torch.allclose(self.basis @ self.basis.T, torch.eye(len(self.basis)), atol=1e-3):
                raise ProfileError("the rows of mgap.basis are not orthonormal")
        for method, settings in metadata.recommendation.get_enabled().items():
            if unsupported := self.find_unsupported_setting(method, settings):
                raise ProfileError(f"its recommendation cannot run: {method}.{': '.join(unsupported)}")

    def with_metadata(self, **updates: object) -> Self:
        """Return a copy with the given metadata fields replaced."""
        return replace(self, metadata=self.metadata.model_copy(update=updates))

    def find_unsupported_setting(self, method: str, settings: StrictModel) -> UnsupportedSetting | None:
        """Return the first of the schema-valid `settings` that this profile does not support, if any."""
        stored_rank = 0 if self.basis is None else len(self.basis)
        if isinstance(settings, MgapSettings) and (settings.rank or 0) > stored_rank:
            return UnsupportedSetting("rank", f"must be at most {stored_rank}")
        uses_quantile = isinstance(settings, GateSettings) and settings.quantile is not None
        if uses_quantile and len(self.metadata.get_enabled()[method].quantiles) < 2:
            return UnsupportedSetting(
                "quantile", "the profile was not calibrated on images; give a threshold"
            )
        return None

    @cached_property
    def recommended(self) -> Methods:
        """The methods and settings that run by default.

        Calibration before format 3 validated only on captions and yes/no questions. From such a
        recommendation, only the re-ranking methods run by default, since they cannot corrupt a completion.
        """
        metadata = self.metadata
        if metadata.format_version >= 3 or "trials" not in metadata.evidence:
            return metadata.recommendation
        return metadata.recommendation.model_copy(update=dict.fromkeys(METHODS.keys() - RERANKING_METHODS))

    @property
    def lacks_scopes(self) -> bool:
        """Whether `calibrate` fitted it before claims had the description scope as a second condition."""
        condition_counts = [
            self.rules[CLAIM, layer].condition_weights.shape[1] for layer in self.get_layers(CLAIM)
        ]
        return condition_counts == [1] and "decision" in self.metadata.evidence

    def get_reranking_vectors(self) -> dict[tuple[str, int, int], Tensor]:
        """Return the re-ranking vectors by (method, layer, rule index), in `token_state` column order."""
        return {
            (method, layer, index): steering_vector
            for method, layer in sorted(self.rules)
            if method in RERANKING_METHODS
            for index, steering_vector in enumerate(self.rules[method, layer].steering_vectors)
        }

    def get_tensors(self) -> dict[str, Tensor]:
        """Return float32 copies of all tensors, by their names in the file."""
        tensors = {} if self.basis is None else {"mgap.basis": self.basis}
        for (method, layer), rules in self.rules.items():
            tensors |= {f"{method}.{layer}.{key}": tensor for key, tensor in zip(RULE_TENSOR_KEYS, rules)}
        return {name: tensor.detach().float().contiguous().clone() for name, tensor in tensors.items()}

    def get_layers(self, method: str) -> list[int]:
        """Return the sorted indices of the layers at which `method` has rules."""
        return sorted(layer for name, layer in self.rules if name == method)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the metadata and tensors, which identifies the profile."""
        return _compute_checksum(self.metadata.model_dump_json(), self.get_tensors())

    def to_bytes(self) -> bytes:
        """Serialize to safetensors, with the metadata and a checksum in the header."""
        metadata_json, tensors = self.metadata.model_dump_json(), self.get_tensors()
        header = {"groundsteer": metadata_json, "sha256": _compute_checksum(metadata_json, tensors)}
        return safetensors.torch.save(tensors, header)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize `data`. Use it for a file that may change: `load` mmaps, and crashes on truncation."""
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(data)
            return cls.load(Path(file.name))

    def save(self, path: Path) -> None:
        """Write atomically: a reader sees the old file or the complete new one."""
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            with temporary_path.open("wb") as file:
                file.write(self.to_bytes())
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate a profile of any supported format. Raise ProfileError on failure."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata() or {}
                tensors = {name: file.get_tensor(name).float().clone() for name in list(file.keys())}
            if "groundsteer" not in header:
                raise ProfileError("it has no groundsteer metadata; see `groundsteer profile import`")
            if header.get("sha256") != _compute_checksum(header["groundsteer"], tensors):
                raise ProfileError("it is corrupt: its checksum does not match")
            metadata = Metadata.model_validate(_migrate_metadata(json.loads(header["groundsteer"])))
            basis = tensors.pop("mgap.basis", None)
            rules = {
                (method, int(layer)): Rules(*(tensors[f"{method}.{layer}.{key}"] for key in RULE_TENSOR_KEYS))
                for method, layer, _ in (name.split(".") for name in tensors)
            }
            profile = cls(metadata, basis, rules)
            # The digest is the stored checksum, even if migration changed the metadata.
            vars(profile)["digest"] = header["sha256"]
            return profile
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
            if first_error["loc"] == ("format_version",):
                reason = f"its format is version {first_error['input']}; upgrade groundsteer to read it"
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            reason = str(error)
        raise ProfileError(reason, path)


def _migrate_metadata(stored: object) -> object:
    """Move `answer_threshold` of formats 1 and 2, the REVIS paper's unused threshold, into `evidence`."""
    if isinstance(stored, dict) and stored.get("format_version") in (1, 2):
        for method in METHODS:
            gate = stored.get(method)
            if isinstance(gate, dict) and (threshold := gate.pop("answer_threshold", None)) is not None:
                stored.setdefault("evidence", {})[f"{method}'s threshold on answers"] = threshold
    return stored


def _compute_checksum(metadata_json: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(metadata_json.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
