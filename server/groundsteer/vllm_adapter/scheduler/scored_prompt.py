"""Collects the gate values of a prompt's last tokens, over the chunks of its prefill."""

import numpy as np

from steering_kernels import layout


class ScoredPrompt:
    def __init__(self, num_prompt_tokens: int, num_scored_tokens: int) -> None:
        self.first_position = num_prompt_tokens - 1 - num_scored_tokens
        # A row for each position from `first_position` to the end of the prompt.
        self.gate_values = np.full((num_scored_tokens + 1, layout.NUM_GATE_VALUES), layout.UNSET, np.float32)

    def add_chunk(self, position: int, rows: np.ndarray) -> None:
        """Store the `rows` that start at `position`. After a preemption, a position may come again."""
        offset = position - self.first_position
        rows = rows[max(0, -offset) :]
        destination = self.gate_values[max(0, offset) :][: len(rows)]
        destination[:] = rows[: len(destination)]
