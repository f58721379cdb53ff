"""Maps offsets in the generated text to offsets in a response's `content`.

A parser removes reasoning and tool calls from the generated text, and `echo` puts the prompt before it.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

# Words and single punctuation marks.
_UNIT_PATTERN = re.compile(r"\s*\w+|\s*\S|\s+")
# The maximum number of units compared when the content is not one substring. The comparison is quadratic.
MAX_COMPARED_UNITS = 4000


class Segment(NamedTuple):
    """`generated[generated_start:generated_end]` appears in the content at `content_start`."""

    generated_start: int
    generated_end: int
    content_start: int


def _match_units(generated: str, content: str) -> Iterator[Segment]:
    generated_units, content_units = (
        _UNIT_PATTERN.findall(text)[-MAX_COMPARED_UNITS:] for text in (generated, content)
    )
    generated_offsets, content_offsets = (
        list(accumulate(map(len, units), initial=len(text) - sum(map(len, units))))
        for text, units in ((generated, generated_units), (content, content_units))
    )
    matcher = SequenceMatcher(
        None, list(map(str.strip, generated_units)), list(map(str.strip, content_units))
    )
    for generated_index, content_index, size in matcher.get_matching_blocks():
        for offset in range(size):
            unit = content_units[content_index + offset].strip()
            generated_end = generated_offsets[generated_index + offset + 1]
            content_end = content_offsets[content_index + offset + 1]
            yield Segment(generated_end - len(unit), generated_end, content_end - len(unit))


class ContentAlignment:
    """Aligns one choice's generated text with its content, chunk by chunk. Offsets count characters."""

    def __init__(self) -> None:
        self.content = ""
        self.segments: list[Segment] = []

    @property
    def generated_end(self) -> int:
        """The offset in the generated text up to which the content has been matched."""
        return self.segments[-1].generated_end if self.segments else 0

    def add_chunk(self, generated: str, added_content: str) -> None:
        """Align a chunk's `added_content` with `generated`, the full text generated so far."""
        cursor, content_start = self.generated_end, len(self.content)
        self.content += added_content
        if not added_content:
            return
        # Reasoning may contain a draft of the answer, so match the last occurrence.
        is_contiguous = self.segments and generated.startswith(added_content, cursor)
        start = cursor if is_contiguous else generated.rfind(added_content, cursor)
        if start >= 0:
            self.segments.append(Segment(start, start + len(added_content), content_start))
        elif added_content.endswith(unmatched := generated[cursor:]):
            self.segments.append(Segment(cursor, len(generated), len(self.content) - len(unmatched)))
        else:
            self.segments += [
                Segment(
                    cursor + segment.generated_start,
                    cursor + segment.generated_end,
                    content_start + segment.content_start,
                )
                for segment in _match_units(unmatched, added_content)
            ]

    def find_in_content(self, generated_start: int, text: str) -> int | None:
        """Return the offset in the content of `text`, or None if it was removed."""
        index = bisect_right(self.segments, generated_start, key=lambda segment: segment.generated_start)
        if not index or generated_start >= (segment := self.segments[index - 1]).generated_end:
            return None
        start = segment.content_start + generated_start - segment.generated_start
        return start if self.content.startswith(text, start) else None
