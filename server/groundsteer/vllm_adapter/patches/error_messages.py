"""Truncates error messages: they quote the request, and vLLM sanitizes them in quadratic time."""

from importlib import import_module
from importlib.util import find_spec

from vllm.entrypoints.serve.exception_handling.utils import sanitize_message

MAX_MESSAGE_LENGTH = 4000
# The modules of `vllm.entrypoints` that import `sanitize_message` by name and serve HTTP requests.
IMPORTERS = (
    "serve.exception_handling.error_response",
    "serve.exception_handling.handlers.http",
    "serve.exception_handling.handlers.validation",
    "anthropic.serving",
)
# These need Cohere's SDK, which is optional.
COHERE_IMPORTERS = ("cohere.api_router", "cohere.serving")


def _truncate_and_sanitize(message: str) -> str:
    if len(message) > MAX_MESSAGE_LENGTH:
        # The end is preserved, because the suggested fix usually follows the quoted input.
        message = f"{message[: MAX_MESSAGE_LENGTH // 2]} [...] {message[-MAX_MESSAGE_LENGTH // 2 :]}"
    return sanitize_message(message)


def patch_error_messages() -> None:
    for name in IMPORTERS + (COHERE_IMPORTERS if find_spec("cohere") else ()):
        vars(import_module(f"vllm.entrypoints.{name}"))["sanitize_message"] = _truncate_and_sanitize
