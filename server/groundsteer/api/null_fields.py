"""Treats a null optional field as omitted, as OpenAI's API does. vLLM rejects many of them."""

from pydantic import JsonValue

type FieldTree = dict[str, FieldTree]

_CONTENT_PART_FIELDS: FieldTree = {
    "image_url": {},
    "video_url": {},
    "audio_url": {},
    "input_audio": {},
    "source": {},
}
_MESSAGE_FIELDS: FieldTree = {
    "content": _CONTENT_PART_FIELDS | {"content": _CONTENT_PART_FIELDS},
    "output": _CONTENT_PART_FIELDS,
    "tool_calls": {"function": {}},
}
# The objects that the APIs define. Any other, such as a JSON schema, is client data in which null is a value.
_REQUEST_FIELDS: FieldTree = {
    "messages": _MESSAGE_FIELDS,
    "input": _MESSAGE_FIELDS,
    "tools": {"function": {}},
    "tool_choice": {},
    "response_format": {"json_schema": {}},
    "text": {"format": {}},
    "output_config": {"format": {}},
    "stream_options": {},
    "reasoning": {},
}


def _remove_nulls(value: JsonValue, tree: FieldTree) -> int:
    """Remove nulls from `value` and from its descendants listed in `tree`. Return the number of changes."""
    if isinstance(value, list):
        # The batch route's `messages` is a list of conversations.
        items = (item for entry in value for item in (entry if isinstance(entry, list) else [entry]))
        return sum(_remove_nulls(item, tree) for item in items if isinstance(item, dict))
    if not isinstance(value, dict):
        return 0
    # A part's payload, whose key is the part's type, is not optional.
    null_keys = [key for key, field in value.items() if field is None and key != value.get("type")]
    for key in null_keys:
        del value[key]
    change_count = len(null_keys)
    if value.get("type") == "input_image" and "detail" not in value:
        # The Responses API defaults it, but the SDK type that vLLM validates against requires it.
        value["detail"] = "auto"
        change_count += 1
    return change_count + sum(_remove_nulls(value[key], tree[key]) for key in tree if key in value)


def remove_null_fields(body: dict[str, JsonValue]) -> bool:
    """Remove the null optional fields of a request `body` in place. Return whether it changed."""
    return _remove_nulls(body, _REQUEST_FIELDS) > 0
