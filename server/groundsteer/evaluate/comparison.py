"""Compares a setting's completions with the unsteered ones: changes, regressions and fixes."""

from dataclasses import replace
from difflib import SequenceMatcher
from enum import StrEnum

from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.evaluate.completions import Completion, CompletionSet
from groundsteer.prompt import PromptKind
from groundsteer.scoring.defects import Defect, DefectChange, find_defects
from groundsteer.text import language_id
from groundsteer.text.degeneration import has_repetition_loop, is_bare_yes_no


class CompletionEvent(StrEnum):
    """What is counted for each completion. The values are metric titles in the result files."""

    CHANGED = "changed"
    REGRESSED = "broken"
    FIXED = "mended"
    COLLAPSED_TO_YES_NO = "turned into a bare yes or no"
    DEFECTIVE = "with a fault"
    REPETITION_LOOP = "loops"


# The other events are relative to the unsteered completion, so they never occur for it.
UNSTEERED_EVENTS = (CompletionEvent.DEFECTIVE, CompletionEvent.REPETITION_LOOP)


def find_completion_defects(case: PromptCase, completion: Completion, unsteered: Completion) -> set[Defect]:
    """Return the defects of `completion`."""
    # A user's prompt declares no language, so the unsteered completion sets the expected one.
    language = case.prompt.language or language_id.detect_language(unsteered.text)
    return find_defects(replace(case.prompt, language=language), completion.text, completion.finished)


def compare_completions(case: PromptCase, completion: Completion, unsteered: Completion) -> DefectChange:
    """Return the defects that `completion` introduces and removes, relative to `unsteered`."""
    return DefectChange.between(
        find_completion_defects(case, unsteered, unsteered),
        find_completion_defects(case, completion, unsteered),
    )


def _detect_events(
    case: PromptCase, completion: Completion, unsteered: Completion, change: DefectChange
) -> set[CompletionEvent]:
    defects = find_completion_defects(case, completion, unsteered)
    has_collapsed = Defect.COLLAPSE in change.introduced
    occurrences = {
        CompletionEvent.CHANGED: completion.text != unsteered.text,
        CompletionEvent.REGRESSED: change.regressed,
        CompletionEvent.FIXED: change.fixed,
        CompletionEvent.COLLAPSED_TO_YES_NO: has_collapsed and is_bare_yes_no(completion.text),
        CompletionEvent.DEFECTIVE: bool(defects),
        CompletionEvent.REPETITION_LOOP: has_repetition_loop(completion.text),
    }
    return {event for event, has_occurred in occurrences.items() if has_occurred}


def compute_text_distance(completion: Completion, unsteered: Completion) -> float:
    """Return a word-level distance, from 0 for identical texts to 1 for no word in common."""
    return 1 - SequenceMatcher(None, unsteered.text.split(), completion.text.split(), autojunk=False).ratio()


class Comparison:
    """One setting's events for every prompt case."""

    def __init__(self, completions: CompletionSet, unsteered: CompletionSet) -> None:
        self.changes_by_case = {
            case: compare_completions(case, completion, unsteered.by_case[case])
            for case, completion in completions.by_case.items()
        }
        self.events_by_case = {
            case: _detect_events(case, completion, unsteered.by_case[case], self.changes_by_case[case])
            for case, completion in completions.by_case.items()
        }

    def count_event(self, event: CompletionEvent) -> int:
        """Return the number of completions with `event`."""
        return sum(event in events for events in self.events_by_case.values())

    def count_events_by_kind(self, cases: list[PromptCase]) -> dict[str, dict[str, int]]:
        """Return the number of completions with each event, for each prompt kind and for "all"."""
        cases_by_kind = {
            str(kind): [case for case in cases if case.prompt.kind is kind] for kind in PromptKind
        }
        return {
            kind: {"replies": len(subset)}
            | {event: sum(event in self.events_by_case[case] for case in subset) for event in CompletionEvent}
            for kind, subset in (cases_by_kind | {"all": cases}).items()
            if subset
        }
