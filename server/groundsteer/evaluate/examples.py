"""Unsteered and steered completions side by side, ordered by decreasing text distance."""

import json
from pathlib import Path

from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.evaluate import comparison
from groundsteer.evaluate.results import Results
from groundsteer.evaluate.tasks import PLAIN, PromptGroup
from groundsteer.reports import html

MAX_GALLERY_SIZE = 50


def _sort_cases_by_distance(results: Results, group: PromptGroup) -> list[PromptCase]:
    def compute_max_distance(case: PromptCase) -> float:
        unsteered = results.completions[PLAIN].by_case[case]
        return max(
            comparison.compute_text_distance(completions.by_case[case], unsteered)
            for completions in results.completions.values()
        )

    return sorted(results.job.cases[group], key=compute_max_distance, reverse=True)


def _has_ground_truth(results: Results, group: PromptGroup) -> bool:
    return group is PromptGroup.CAPTIONS and bool(results.job.labelled_images)


def _find_object_spans(
    results: Results, group: PromptGroup, case: PromptCase, setting: str
) -> list[tuple[int, int, bool]]:
    """Return (start, stop, is_absent) for each object mention, with offsets in characters."""
    job, completion = results.job, results.completions[setting].by_case[case]
    if _has_ground_truth(results, group):
        caption = completion.to_caption(job.labelled_images[case.path], job.lexicon)
        return [
            (mention.start, mention.stop, mention.name not in caption.present_classes)
            for mention in caption.find_mentions(job.lexicon)
        ]
    labels = results.judge_results.label_mentions(case, completion.text) if results.judge_results else []
    return [(mention.start, mention.stop, is_absent) for mention, is_absent in labels]


def _format_defects(results: Results, case: PromptCase, setting: str) -> str:
    completion, unsteered = (results.completions[name].by_case[case] for name in (setting, PLAIN))
    change = comparison.compare_completions(case, completion, unsteered)
    preexisting = comparison.find_completion_defects(case, completion, unsteered) - change.introduced
    defects_by_title = {"Broken": change.introduced, "Mended": change.removed, "Fault": preexisting}
    return " ".join(
        f"{title}: {', '.join(sorted(defects))}." for title, defects in defects_by_title.items() if defects
    )


def _render_completion(
    results: Results, group: PromptGroup, case: PromptCase, setting: str
) -> html.RenderedCompletion:
    spans, offset, text = [], 0, results.completions[setting].by_case[case].text
    for start, stop, is_absent in _find_object_spans(results, group, case, setting):
        spans += [(text[offset:start], ""), (text[start:stop], "absent" if is_absent else "present")]
        offset = stop
    return html.RenderedCompletion([*spans, (text[offset:], "")], _format_defects(results, case, setting))


def _format_prompt(case: PromptCase) -> str:
    messages = case.prompt.build_messages(None)
    if len(messages) == 1:
        return messages[0]["content"][0]["text"]
    return "\n".join(f"{message['role']}: {message['content'][0]['text']}" for message in messages)


def build_galleries(results: Results) -> list[html.Gallery]:
    """Return one gallery for each prompt group, with its most changed cases."""
    galleries = []
    for group, cases in results.job.cases.items():
        examples = [
            html.GalleryExample(
                case.path,
                _format_prompt(case),
                {
                    setting: _render_completion(results, group, case, setting)
                    for setting in results.completions
                },
            )
            for case in _sort_cases_by_distance(results, group)[:MAX_GALLERY_SIZE]
        ]
        label_source = "the judge model" if results.judge_results else None
        if _has_ground_truth(results, group):
            label_source = "the ground-truth labels"
        note = f"Showing {len(examples)} of {len(cases)} prompts, most changed first. replies.jsonl has all."
        galleries.append(html.Gallery(f"{group}, side by side", note, label_source, examples))
    return galleries


def write_completions(path: Path, results: Results) -> None:
    """Write one JSON line for each prompt case, with every setting's completion."""
    with path.open("w", encoding="utf-8") as file:
        for group in results.job.cases:
            for case in _sort_cases_by_distance(results, group):
                record = {
                    "image": str(case.path),
                    "group": group,
                    "kind": case.prompt.kind,
                    "prompt": _format_prompt(case),
                    "replies": {
                        setting: {
                            "text": completions.by_case[case].text,
                            "faults": _format_defects(results, case, setting),
                        }
                        for setting, completions in results.completions.items()
                    },
                }
                print(json.dumps(record), file=file)
