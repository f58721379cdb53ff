"""An invalid vLLM flag becomes a UserError, and an error in groundsteer's code does not."""

import subprocess
import sys
from typing import Annotated

import pytest
from pydantic import AfterValidator, TypeAdapter, ValidationError

from calibration_artifacts.errors import UserError
from groundsteer.vllm_adapter import launcher
from groundsteer.vllm_adapter.frontend.body_limits import _parse_integer


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--max-model-len", "100000000"], "invalid ModelConfig: User-specified max_model_len"),
        (["--enable-auto-tool-choice"], "requires --tool-call-parser"),
        (["--headless", "--api-server-count", "2"], "cannot be used with --headless"),
    ],
)
def test_invalid_flag_prints_one_message(tiny_model, flags, expected_message):
    command = [sys.executable, "-m", "groundsteer", "serve", tiny_model.model]
    result = subprocess.run([*command, "--port", "0", *flags], capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and expected_message in result.stderr, result.stderr
    assert "Traceback" not in result.stdout + result.stderr


def test_error_from_groundsteer_code_is_not_translated():
    with pytest.raises(ValueError) as exc_info, launcher.translate_vllm_errors(ValueError):
        _parse_integer("x")
    assert not isinstance(exc_info.value, UserError)


def test_error_from_groundsteer_code_in_a_validator_is_not_translated():
    adapter = TypeAdapter(Annotated[str, AfterValidator(_parse_integer)])
    with pytest.raises(ValidationError), launcher.translate_vllm_errors(ValueError):
        adapter.validate_python("x")
