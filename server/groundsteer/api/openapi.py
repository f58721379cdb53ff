"""Describes groundsteer in vLLM's OpenAPI schema, which /docs shows."""

import base64
import io

from fastapi import FastAPI
from PIL import Image, ImageDraw
from pydantic import JsonValue, TypeAdapter

from calibration_artifacts.settings import Steering
from groundsteer.api.steering_report import SteeringReport
from steering_kernels.methods import METHODS

_METHOD_LINES = "\n".join(f"- `{name}`: {method.summary}" for name, method in METHODS.items())
DESCRIPTION = f"""\
An OpenAI-compatible server that steers a vision-language model to hallucinate fewer objects.

Requests accept one extra field, `steering`. Omit it for the server's default, send `false` for the unsteered
model, or list the methods to run:

{_METHOD_LINES}

`"steering": {{"claims": true}}` reports each object mentioned, with the probability that it is absent.
`"fields": true` scores each JSON value, and `abstain` removes the values that are probably wrong.
`GET /v1/steering/profiles` lists the profiles and their methods. [Try it in the playground](playground).
"""
SECURITY_SCHEMES = {
    "api_key": {"type": "http", "scheme": "bearer", "description": "The server's --api-key, if it has one."}
}
# vLLM's component schemas that gain a `steering` property.
REQUEST_SCHEMA_NAMES = (
    "ChatCompletionRequest",
    "BatchChatCompletionRequest",
    "CompletionRequest",
    "ResponsesRequest",
    "AnthropicMessagesRequest",
)
RESPONSE_SCHEMA_NAMES = (
    "ChatCompletionResponseChoice",
    "ChatCompletionResponseStreamChoice",
    "CompletionResponseChoice",
    "ResponsesResponse",
)


def _draw_example_image() -> str:
    """Return a base64 PNG of a red circle, small enough to show in an example."""
    image, buffer = Image.new("P", (64, 64), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((12, 12, 52, 52), "red")
    image.save(buffer, "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def build_examples(model: str, is_multimodal: bool) -> dict[str, dict[str, JsonValue]]:
    """Map each request schema's name to an example body that this server accepts."""
    text = "Describe this image." if is_multimodal else "Describe a garden."
    image_base64 = _draw_example_image()
    url = f"data:image/png;base64,{image_base64}"

    def build_messages(image_part: JsonValue, text_type: str = "text") -> list[JsonValue]:
        image_parts = [image_part] if is_multimodal else []
        return [{"role": "user", "content": [*image_parts, {"type": text_type, "text": text}]}]

    messages = build_messages({"type": "image_url", "image_url": {"url": url}})
    source: JsonValue = {"type": "base64", "media_type": "image/png", "data": image_base64}
    bodies: dict[str, dict[str, JsonValue]] = {
        "ChatCompletionRequest": {"messages": messages, "max_tokens": 96},
        "BatchChatCompletionRequest": {"messages": [messages], "max_tokens": 96},
        "VerifyRequest": {
            "messages": [*messages, {"role": "assistant", "content": "A red circle and a dog."}]
        },
        "CompletionRequest": {"prompt": "The garden is", "max_tokens": 96},
        "ResponsesRequest": {
            "input": build_messages(
                {"type": "input_image", "image_url": url, "detail": "auto"}, "input_text"
            ),
            "max_output_tokens": 96,
        },
        "AnthropicMessagesRequest": {
            "messages": build_messages({"type": "image", "source": source}),
            "max_tokens": 96,
        },
    }
    return {name: {"model": model, **body, "steering": {"claims": True}} for name, body in bodies.items()}


def document_steering(app: FastAPI) -> None:
    """Add the `steering` field, request examples and the API key scheme to `app`'s OpenAPI document."""
    app.title, app.description = "groundsteer", DESCRIPTION
    build_vllm_document = app.openapi

    def build_document() -> dict[str, JsonValue]:
        document = build_vllm_document()
        schemas = document["components"]["schemas"]
        for adapter, schema_names in (
            (TypeAdapter(Steering | bool | None), REQUEST_SCHEMA_NAMES),
            (TypeAdapter(SteeringReport), RESPONSE_SCHEMA_NAMES),
        ):
            field_schema = adapter.json_schema(ref_template="#/components/schemas/{model}")
            schemas |= field_schema.pop("$defs")
            for name in schemas.keys() & schema_names:
                schemas[name]["properties"]["steering"] = field_schema
        examples = build_examples(
            app.state.openai_serving_models.base_model_paths[0].name,
            app.state.profile_manager.engine.vllm_config.model_config.is_multimodal_model,
        )
        for name in schemas.keys() & examples.keys():
            schemas[name]["example"] = examples[name]
        document["components"]["securitySchemes"] = SECURITY_SCHEMES
        document["security"] = [{"api_key": []}, {}]
        return document

    app.openapi = build_document  # type: ignore[method-assign]
