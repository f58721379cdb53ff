"""The base class of the training tables, and the conversion of linear probes to rules."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from calibration_artifacts.fitting import LinearProbe
from calibration_artifacts.profile import Rules

# The `image_index` of the prompt suite's charts and screenshots, which are not training images.
SYNTHETIC_IMAGE_INDEX = -1

# A weight [hidden_size] and an offset. It is true for hidden state h if `weight · h / ‖h‖ + offset > 0`.
type Condition = tuple[Tensor, float]


@dataclass
class TensorTable:
    """A table whose fields are tensors with the same first dimension."""

    # An index into the training images, or SYNTHETIC_IMAGE_INDEX.
    image_index: Tensor
    # [num_rows, num_recorded_layers, hidden_size]. A `layer_index` argument indexes the second dimension.
    hidden_states: Tensor

    def __len__(self) -> int:
        return len(self.image_index)

    def __getitem__(self, mask: Tensor) -> Self:
        return type(self)(**{field.name: getattr(self, field.name)[mask] for field in fields(self)})

    @classmethod
    def concatenate(cls, tables: Iterable[Self]) -> Self:
        columns = zip(*(vars(table).values() for table in tables))
        return cls(*map(torch.cat, columns))

    def sample_row_mask(self, required_mask: Tensor, extra_row_count: int) -> Tensor:
        """Return `required_mask` plus about `extra_row_count` other rows, sampled with a fixed seed."""
        probability = extra_row_count / max(1, int((~required_mask).sum()))
        generator = torch.Generator().manual_seed(0)
        return required_mask | (torch.rand(len(self), generator=generator) < probability)


def build_condition(probe: LinearProbe, scale: float = 1, threshold: float = 0) -> Condition:
    """Return the condition that the log-odds are above `threshold`, or below it if `scale < 0`."""
    return probe.weight * scale, (probe.bias - threshold) * scale


def build_rules(conditions: list[list[Condition]]) -> Rules:
    """Return a rule for each list of conditions, with a zero steering vector."""
    gates = torch.stack([torch.stack([weight for weight, _ in rule]) for rule in conditions])
    offsets = torch.tensor([[offset for _, offset in rule] for rule in conditions])
    return Rules(gates, offsets, torch.zeros_like(gates[:, 0]))
