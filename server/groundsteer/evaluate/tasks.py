"""The inputs of an evaluation: steering settings, prompts and questions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from calibration_artifacts.errors import UserError
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.datasets.questions import Question
from groundsteer.datasets.readers import read_json_lines
from groundsteer.evaluate.value_tasks import ValueCase, ValueTask
from groundsteer.prompt import Prompt

# The name of the unsteered setting, which is the baseline for all others.
PLAIN = "plain"


class PromptGroup(StrEnum):
    """The sources of open-ended prompts. The values are section titles in the result files."""

    CUSTOM = "Your prompts"
    CAPTIONS = "Captions"
    PROMPT_SUITE = "Everyday requests"


@dataclass
class EvaluationJob:
    """Everything to request and score in one evaluation."""

    # Maps a setting name to the value of the `steering` request field. PLAIN comes first.
    settings: dict[str, bool | Mapping[str, object]]
    # No group is empty.
    cases: dict[PromptGroup, list[PromptCase]]
    questions: list[Question]
    lexicon: ClassLexicon
    # The number of images.
    image_count: int
    # The images whose labels are exhaustive: either all images or none.
    labelled_images: dict[Path, ImageRecord] = field(default_factory=dict)
    # Classes that are also scored separately.
    classes: set[str] = field(default_factory=set)
    temperature: float = 0.0
    log_loss: bool = False
    # Whether to request the unsteered completions twice if the endpoint is not deterministic.
    allows_control: bool = True
    # None disables reasoning on a groundsteer server, and omits the field for any other.
    chat_template_kwargs: Mapping[str, object] | None = None
    # No list is empty. These tasks use their own settings instead of `settings`.
    value_cases: dict[ValueTask, list[ValueCase]] = field(default_factory=dict)

    @property
    def compares_settings(self) -> bool:
        """Whether any task uses `settings`."""
        return bool(self.cases or self.questions)

    @property
    def steered(self) -> list[str]:
        """The names of all settings except PLAIN."""
        return [setting for setting in self.settings if setting != PLAIN]

    @property
    def caption_prompts(self) -> list[Prompt]:
        """The distinct prompts of the captions."""
        return list(dict.fromkeys(case.prompt for case in self.cases.get(PromptGroup.CAPTIONS, [])))

    @property
    def all_cases(self) -> list[PromptCase]:
        """The prompt cases of all groups."""
        return [case for cases in self.cases.values() for case in cases]


def read_pope(path: Path, image_directory: Path) -> list[Question]:
    """Read an official POPE file: JSON Lines with `image`, `text` and `label`."""
    questions = []
    for line_number, entry in read_json_lines(path):
        image, text, label = entry.get("image"), entry.get("text"), str(entry.get("label")).strip().lower()
        if not (isinstance(image, str) and isinstance(text, str) and text.strip() and label in ("yes", "no")):
            raise UserError(
                f'{path}, line {line_number}: expected `image`, `text`, and a `label` of "yes" or "no"'
            )
        questions.append(
            Question(image_directory / image.strip(), text.replace("\xa0", " ").strip(), label, path.stem)
        )
    if not questions:
        raise UserError(f"{path} contains no questions")
    return questions
