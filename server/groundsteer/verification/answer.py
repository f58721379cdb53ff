"""What scoring reads from a request and its response, independently of the route."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import JsonValue


class ToolCall(NamedTuple):
    name: str
    arguments: str


class Answer(NamedTuple):
    """A choice's message, after vLLM's reasoning and tool parsers."""

    content: str
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class PromptContext:
    # The text of the last user message.
    question: str = ""
    # The JSON schema of each tool's arguments, by the tool's name.
    tool_schemas: Mapping[str, JsonValue] = field(default_factory=dict)
    # The JSON schema of the content. None if it is unconstrained, and False if its grammar is no schema.
    content_schema: JsonValue = None
    # Checked only if the question asks for text.
    are_images_blank: bool = False


def _list_objects(value: JsonValue) -> list[dict[str, JsonValue]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def read_message_text(content: JsonValue) -> str:
    """Return the text of a message's `content`, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(text for part in _list_objects(content) if isinstance(text := part.get("text"), str))


def _read_question(messages: JsonValue) -> str:
    contents = [
        message.get("content") for message in _list_objects(messages) if message.get("role") == "user"
    ]
    return read_message_text(contents[-1] if contents else None)


def read_prompt_contexts(body: Mapping[str, JsonValue]) -> list[PromptContext]:
    """Return a context for each conversation in the unvalidated `body` of any generation route."""
    functions = [
        nested if isinstance(nested := tool.get("function"), dict) else tool
        for tool in _list_objects(body.get("tools"))
    ]
    tool_schemas = {
        str(function.get("name")): function.get("parameters") or function.get("input_schema") or {}
        for function in functions
    }
    messages = body.get("messages", body.get("input"))
    is_batch = isinstance(messages, list) and messages and isinstance(messages[0], list)
    conversations = messages if is_batch and isinstance(messages, list) else [messages]
    return [PromptContext(_read_question(conversation), tool_schemas) for conversation in conversations]
