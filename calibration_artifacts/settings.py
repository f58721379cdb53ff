"""Schemas of a request's `steering` object and of a profile's recommended settings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from steering_kernels.methods import METHODS, Action

Alpha = Annotated[float, Field(ge=-10, le=10)]
Lambda = Annotated[float, Field(ge=0)]
Cosine = Annotated[float, Field(ge=-1, le=1)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Retries = Annotated[int, Field(ge=0, le=32)]


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields, type coercion and non-finite floats."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, frozen=True, serialize_by_alias=True
    )


class VectorSettings(StrictModel):
    alpha: Alpha | None = Field(
        default=None, description="Strength of the steering. 0 reports the gate values and changes nothing."
    )


class MgapSettings(VectorSettings):
    lambda_: Lambda | None = Field(
        default=None, alias="lambda", description="Entropy scale of the gate, tanh(lambda * entropy)."
    )
    rank: int | None = Field(
        default=None, ge=1, description="Number of basis vectors to use, up to the stored rank."
    )


class GateSettings(VectorSettings):
    quantile: UnitInterval | None = Field(
        default=None,
        description="Sets the threshold to this quantile of the calibrated risk. Excludes `threshold`.",
    )
    threshold: Cosine | None = Field(
        default=None, description="Steer where the risk exceeds this value. A lower value steers more often."
    )

    @model_validator(mode="after")
    def _check_threshold_is_unambiguous(self) -> Self:
        if self.quantile is not None and self.threshold is not None:
            raise ValueError("give quantile or threshold, not both")
        return self


class RetractSettings(StrictModel):
    threshold: UnitInterval | None = Field(
        default=None, description="Retract an object if its probability of being absent exceeds this value."
    )
    retries: Retries | None = Field(
        default=None, description="Maximum number of retractions per completion. 0 changes nothing."
    )


DEFAULT_ABSTAIN_THRESHOLD = 0.5


class AbstainSettings(StrictModel):
    threshold: UnitInterval | None = Field(
        default=None,
        description=f"Remove a value whose p_error exceeds this; {DEFAULT_ABSTAIN_THRESHOLD} by default.",
    )


SETTINGS: dict[Action, type[StrictModel]] = {
    Action.GATED_ADD: GateSettings,
    Action.RERANK: GateSettings,
    Action.CONSTANT_ADD: VectorSettings,
    Action.PROJECT: MgapSettings,
    Action.RETRACT: RetractSettings,
}


class ByMethod(StrictModel):
    """Base class of the models that have one optional field per method."""

    def get_enabled(self) -> dict[str, Any]:
        """Return the fields that are not None, by method name. Their types depend on the subclass."""
        return {name: value for name in METHODS if (value := getattr(self, name)) is not None}


def create_method_model(model_name: str, field_types: Mapping[Action, type[StrictModel]]) -> type[ByMethod]:
    """Create a model with one optional field per method, typed by the method's action."""
    fields: dict[str, Any] = {
        name: (field_types[method.action] | None, Field(default=None, description=method.summary))
        for name, method in METHODS.items()
    }
    return create_model(model_name, __base__=ByMethod, **fields)


if TYPE_CHECKING:
    MethodSettings = ByMethod
else:
    MethodSettings = create_method_model("MethodSettings", SETTINGS)


class Methods(MethodSettings):
    """Exactly the listed methods run. An omitted setting takes the profile's default."""


class Steering(Methods):
    """If no method is listed, a request with an image uses the profile's recommendation."""

    profile: str | None = Field(
        default=None, description="A name from /v1/steering/profiles; the first by default."
    )
    claims: bool | None = Field(
        default=None,
        description="Report each object that the completion asserts, with its probability of being absent.",
    )
    fields: bool | None = Field(
        default=None,
        description="Report each JSON value, with the probability that the image does not support it.",
    )
    verify: bool | None = Field(
        default=None,
        description="Also ask the model a yes/no question about each claim and field. By default, only "
        "where the profile cannot score without one.",
    )
    abstain: AbstainSettings | None = Field(
        default=None,
        description="A method: removes JSON values that are probably wrong, and rejects a false premise.",
    )
    trace: bool | None = Field(default=None, description="Report every token's gate values.")
    hindsight: bool | None = Field(
        default=None, description="Like `trace`, and also score each word from the next step's hidden state."
    )

    @property
    def needs_scoring(self) -> bool:
        return bool(self.claims or self.fields or self.abstain)

    @property
    def needs_profile(self) -> bool:
        """False if it asks only for scoring, which works on any model."""
        return (
            bool(self.get_enabled() or self.profile or self.trace or self.hindsight) or not self.needs_scoring
        )
