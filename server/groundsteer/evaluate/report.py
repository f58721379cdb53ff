"""Writes the results to the terminal, to JSON and to HTML, each with the verdict first."""

import json
from dataclasses import asdict
from pathlib import Path

from groundsteer.evaluate import examples
from groundsteer.evaluate.comparison import CompletionEvent
from groundsteer.evaluate.glossary import build_glossary
from groundsteer.evaluate.plots import build_plots
from groundsteer.evaluate.results import Results
from groundsteer.evaluate.tables import build_tables
from groundsteer.evaluate.tasks import PLAIN
from groundsteer.evaluate.value_results import VALUE_FILE_NAME, build_value_caveats, write_scored_values
from groundsteer.evaluate.verdict import compute_verdict
from groundsteer.reports import html, terminal


def _build_run_metadata(model: str, results: Results) -> dict[str, object]:
    job, judge_results = results.job, results.judge_results
    metadata: dict[str, object] = {
        "model": model,
        "judge": judge_results.model if judge_results else None,
        "photos": job.image_count,
        "replies": len(job.all_cases),
        "questions": len(job.questions),
        "settings": job.settings,
        "temperature": job.temperature,
    }
    if judge_results:
        metadata["judge_questions"] = len(judge_results.log_odds)
        metadata["judge_unlabelled"] = judge_results.unlabelled_count
    if prompts := job.caption_prompts:
        texts = [prompt.text for prompt in prompts]
        metadata |= {"caption_prompt": texts[0]} if len(texts) == 1 else {"caption_prompts": texts}
        metadata["max_tokens"] = prompts[0].max_tokens
    if job.value_cases:
        metadata["value_prompts"] = {task: len(cases) for task, cases in job.value_cases.items()}
    return metadata


def _build_caveats(results: Results) -> list[str]:
    job, judge_results, caveats = results.job, results.judge_results, []
    if job.compares_settings and not job.steered:
        caveats.append("Only the plain (unsteered) model was evaluated, so there is no verdict.")
    if judge_results and judge_results.is_self_judge:
        caveats.append(
            "Objects were labelled present or absent by the evaluated model itself, without steering. A "
            "model tends to confirm its own hallucinations, so set --judge to a stronger model."
        )
    elif judge_results:
        caveats.append(
            f"Objects were labelled present or absent by the judge model {judge_results.model}, so some "
            "labels may be wrong."
        )
    if judge_results and judge_results.unlabelled_count:
        caveats.append(
            f"{judge_results.unlabelled_count} of the judge's {len(judge_results.log_odds)} answers were not "
            "a clear yes or no. Those objects are unlabelled, and count as neither present nor absent."
        )
    unsteered_completions = results.completions[PLAIN].by_case.values()
    if job.log_loss and all(completion.log_loss is None for completion in unsteered_completions):
        caveats.append("There is no log-loss, because the endpoint does not return vLLM's prompt_logprobs.")
    return [*caveats, *build_value_caveats(results.scored_replies)]


def publish_results(output_directory: Path, model: str, results: Results) -> None:
    """Write results.json, report.html and the JSON Lines files, and print the verdicts and tables."""
    metadata, caveats = _build_run_metadata(model, results), _build_caveats(results)
    tables = build_tables(results)
    verdicts = {setting: compute_verdict(results, setting) for setting in results.job.steered}
    reasons_by_headline = {verdict.headline: verdict.reasons for verdict in verdicts.values()}
    control = results.control_comparison
    document = {
        "verdicts": {setting: verdict._asdict() for setting, verdict in verdicts.items()},
        "regression_tests": {setting: asdict(test) for setting, test in results.regression_tests.items()},
        "control": control and {event: control.count_event(event) for event in CompletionEvent},
        **metadata,
        "results": results.to_json(),
        "by_kind": results.count_events_by_kind(),
    }
    (output_directory / "results.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
    examples.write_completions(output_directory / "replies.jsonl", results)
    if results.scored_replies:
        write_scored_values(output_directory / VALUE_FILE_NAME, results.scored_replies)
    page_path = output_directory / "report.html"
    html.write_page(
        page_path,
        f"Evaluation of {model}",
        [*caveats, f"Run configuration: {json.dumps(metadata, ensure_ascii=False)}"],
        build_plots(results),
        tables,
        verdicts=reasons_by_headline,
        glossary=build_glossary([section.topic for section in results.sections]),
        galleries=examples.build_galleries(results),
    )
    for headline, reasons in reasons_by_headline.items():
        terminal.print_text("\n  ".join([headline, *reasons]))
    for caveat in caveats:
        terminal.print_text(caveat)
    terminal.print_tables(tables)
    if results.job.compares_settings:
        terminal.print_text(
            "Below each steered value: its difference from plain (unsteered) and, given enough images, the "
            "95% confidence interval of that difference. A line that starts with a percentage is the "
            "relative change. Below each plain value: its confidence interval."
        )
    if results.scored_replies:
        terminal.print_text(
            "Brackets are 95% confidence intervals. "
            f"{output_directory / VALUE_FILE_NAME} lists each value with its label and scores."
        )
    terminal.print_text(
        f"{page_path} defines the metrics and shows the completions; results.json has all values."
    )
