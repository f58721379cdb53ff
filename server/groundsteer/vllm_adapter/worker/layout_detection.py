"""Detects each decoder layer's `ResidualLayout` with one forward pass.

Each layer's output is overwritten. One row gets a synthetic `(hidden_states, residual)` pair, and one row
for each layout gets a pair that is equivalent under that layout. The row for which the next layer computes
the same output as for the first identifies the layout.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from calibration_artifacts.errors import UserError
from groundsteer.vllm_adapter.worker.residual_stream import (
    ResidualLayout,
    ResidualStream,
    unpack_layer_output,
)

BASELINE_ROW, UNRELATED_ROW, NUM_ROWS = 0, 1, 5
# If two layouts match, as SPLIT and UNREDUCED do without tensor parallelism, the first is selected.
ROW_BY_LAYOUT = {ResidualLayout.WHOLE: 2, ResidualLayout.SPLIT: 3, ResidualLayout.UNREDUCED: 4}
# A fraction of the distance to the unrelated row: above rounding error, and far below a wrong layout's.
RELATIVE_TOLERANCE = 0.05


def _create_test_outputs(hidden_size: int, tensor_parallel_size: int) -> tuple[Tensor, Tensor]:
    """Return two [NUM_ROWS, hidden_size] tensors of small integers, whose sums are exact in any dtype."""
    hidden_states, residual, unrelated = torch.randint(
        -4, 5, (3, hidden_size), generator=torch.Generator().manual_seed(0)
    )
    zeros = torch.zeros_like(hidden_states)
    rows = {
        BASELINE_ROW: (hidden_states, residual),
        UNRELATED_ROW: (unrelated, zeros),
        ROW_BY_LAYOUT[ResidualLayout.WHOLE]: (hidden_states, zeros),
        ROW_BY_LAYOUT[ResidualLayout.SPLIT]: (hidden_states + residual, zeros),
        ROW_BY_LAYOUT[ResidualLayout.UNREDUCED]: (zeros, tensor_parallel_size * hidden_states + residual),
    }
    hidden_rows, residual_rows = zip(*(rows[row] for row in range(NUM_ROWS)))
    return torch.stack(hidden_rows), torch.stack(residual_rows)


def _infer_layout(next_outputs: list[Tensor]) -> ResidualLayout | None:
    rows = torch.cat([tensor.flatten(1) for tensor in next_outputs if len(tensor) == NUM_ROWS], 1).float()
    distances = (rows - rows[BASELINE_ROW]).norm(dim=1).tolist()
    return next(
        (
            layout
            for layout, row in ROW_BY_LAYOUT.items()
            if distances[row] < RELATIVE_TOLERANCE * distances[UNRELATED_ROW]
        ),
        None,
    )


@contextmanager
def disable_compilation(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly. vLLM compiles on the first call, and would trace the detector's hooks."""
    compiled_modules = [
        module for module in model.modules() if getattr(module, "do_not_compile", True) is False
    ]
    for module in compiled_modules:
        module.do_not_compile = True  # type: ignore[assignment]
    try:
        yield
    finally:
        for module in compiled_modules:
            module.do_not_compile = False  # type: ignore[assignment]


class _ZeroInitMode(TorchFunctionMode):
    """Zeroes `torch.empty` tensors: without a cache, a recurrent layer leaves its output uninitialized."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = function(*args, **kwargs or {})
        return result.zero_() if function in (torch.empty, torch.empty_like, Tensor.new_empty) else result


class ResidualLayoutDetector:
    def __init__(
        self,
        model_name: str,
        layers: nn.ModuleList,
        hidden_size: int,
        tensor_parallel_size: int,
        run_model: Callable[[int], Tensor | None],
    ) -> None:
        """`run_model(num_tokens)` runs a forward pass in which the tokens are independent.

        It returns the final hidden states on the last pipeline stage, and otherwise None.
        """
        self.model_name, self.hidden_size = model_name, hidden_size
        self.test_outputs = _create_test_outputs(hidden_size, tensor_parallel_size)
        self.outputs: dict[int, list[Tensor]] = {}
        with ExitStack() as hooks, torch.inference_mode(), _ZeroInitMode():
            for index, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_hook(partial(self._overwrite_output, index)))
            if (final_hidden_states := run_model(NUM_ROWS)) is not None:
                self.outputs[len(layers)] = [final_hidden_states.clone()]

    def _has_token_rows(self, tensors: list[Tensor]) -> bool:
        return all(tensor.shape == (NUM_ROWS, self.hidden_size) for tensor in tensors)

    def _overwrite_output(
        self, index: int, layer: nn.Module, args: tuple[object, ...], output: object
    ) -> None:
        tensors = unpack_layer_output(output)
        self.outputs[index] = [tensor.clone() for tensor in tensors]
        if len(tensors) == 2 and self._has_token_rows(tensors):
            for tensor, test_output in zip(tensors, self.test_outputs):
                tensor.copy_(test_output)

    def get_stream(self, index: int) -> ResidualStream:
        """Return the residual stream accessor for layer `index`. Raise UserError if it is unsupported."""
        return ResidualStream(self.hidden_size, self._detect_layout(index))

    def _detect_layout(self, index: int) -> ResidualLayout:
        def create_error(reason: str) -> UserError:
            return UserError(f"Cannot steer {self.model_name}: layer {index} {reason}")

        if not (tensors := self.outputs.get(index)):
            raise create_error("is not called as a module, or returns no tensor")
        if len(tensors) > 2:
            raise create_error("returns more than two tensors")
        if not self._has_token_rows(tensors):
            raise create_error("does not return one row for each token")
        if len(tensors) == 1:
            return ResidualLayout.WHOLE
        if index + 1 not in self.outputs:
            # The next layer is on another pipeline stage.
            if index - 1 not in self.outputs:
                raise create_error("is alone on its pipeline stage")
            return self._detect_layout(index - 1)
        if (layout := _infer_layout(self.outputs[index + 1])) is None:
            raise create_error("returns two tensors that do not add up to the residual stream")
        return layout
