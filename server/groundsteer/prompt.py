"""A prompt: its chat messages, its output schema and its token limit."""

import json
import zlib
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

DEFAULT_MAX_TOKENS = 128


class PromptKind(StrEnum):
    ALT_TEXT = "alt text"
    TITLE = "title"
    TAGS = "tags"
    LIST = "list"
    JSON_SCHEMA = "JSON schema"
    TOOL_CALL = "tool call"
    MULTIPLE_CHOICE = "multiple choice"
    SYSTEM_PROMPT = "system prompt"
    SEVERAL_TURNS = "several turns"
    OTHER_LANGUAGE = "other language"
    CHART = "chart"
    SCREENSHOT = "screenshot"
    SHORT_QUESTION = "short question"
    CAPTION = "caption"
    CUSTOM = "your prompts"


@dataclass(frozen=True)
class Prompt:
    kind: PromptKind
    text: str
    system: str | None = None
    # The preceding conversation, as (user message, assistant message) pairs.
    turns: tuple[tuple[str, str], ...] = ()
    # A serialized JSON schema, so that a Prompt is hashable. With `tool`, the schema of its arguments.
    schema: str | None = None
    tool: str | None = None
    max_tokens: int = DEFAULT_MAX_TOKENS
    # The completion's expected language, as returned by `detect_language`. None accepts any language.
    language: str | None = None
    # The options of a multiple-choice question, in the order A, B, C.
    choices: tuple[str, ...] = ()

    @classmethod
    def from_text(
        cls, text: str, max_tokens: int = DEFAULT_MAX_TOKENS, kind: PromptKind = PromptKind.CAPTION
    ) -> Self:
        """Create a single-turn prompt with no system message or schema."""
        return cls(kind, text, max_tokens=max_tokens)

    @property
    def grammar(self) -> dict[str, Any] | None:
        """The JSON schema that constrains the completion."""
        return json.loads(self.schema) if self.schema else None

    def build_messages(self, image_part: dict[str, Any] | None) -> list[dict[str, Any]]:
        """Return OpenAI chat messages, with `image_part` at the start of the first user message."""
        # Many chat templates drop `tools`, so the text names the tool too.
        user_text = f"{self.text}\nCall {self.tool} with JSON arguments." if self.tool else self.text
        history = [pair for turn in self.turns for pair in zip(("user", "assistant"), turn)]
        system = [("system", self.system)] if self.system else []
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}]}
            for role, text in [*system, *history, ("user", user_text)]
        ]
        if image_part:
            messages[len(system)]["content"].insert(0, image_part)
        return messages

    def build_request_fields(self, tool_parser: bool = False) -> dict[str, Any]:
        """Return the chat completion request fields that enforce `schema`.

        vLLM rejects a named tool without --tool-call-parser, so unless `tool_parser` is set, the tool's
        schema is sent as `response_format`.
        """
        if not self.schema:
            return {}
        if self.tool and tool_parser:
            return {
                "tools": [{"type": "function", "function": {"name": self.tool, "parameters": self.grammar}}],
                "tool_choice": {"type": "function", "function": {"name": self.tool}},
            }
        json_schema = {"name": self.tool or "reply", "schema": self.grammar}
        return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def derive_seed(path: Path, text: str) -> int:
    """Return a 31-bit sampling seed that depends only on the image's file name and on `text`.

    It is the same for every setting, batch and directory, so completions differ only by steering.
    """
    return zlib.crc32(json.dumps([path.name, text]).encode()) >> 1
