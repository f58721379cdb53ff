"""`groundsteer evaluate` against mock endpoints, for which the correct verdict is known."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from groundsteer.cli import main
from groundsteer.evaluate import plots
from groundsteer.evaluate.metrics import TRUNCATION_BASELINE
from groundsteer.evaluate.runner import DETERMINISM_CHECK_COUNT

PROFILES = [{"id": "default", "claims": True}]
HALLUCINATED_CAPTION = "A cat sits on a sofa with a dog."
CORRECT_CAPTION = "A cat sits on a sofa."
SPANISH_CAPTION = "Un gato en el sofá de la casa."


def respond_as_judge(text, body):
    return "No." if "dog" in text else "Yes."


def build_responder(steered, unsteered=HALLUCINATED_CAPTION):
    """`steered` is the steered response, or a function that returns it given the request body."""

    def respond(text, body):
        if text.startswith("Is there"):
            return respond_as_judge(text, body)
        if body["steering"] is False:
            return unsteered
        return steered(body) if callable(steered) else steered

    return respond


@pytest.fixture
def start_model(start_endpoint):
    return lambda *responses: start_endpoint(build_responder(*responses), PROFILES)


@pytest.fixture
def run_evaluate(image_paths, tmp_path):
    def run_command(server, *flags, input_flags=("--images", image_paths[0].parent)):
        main(list(map(str, ["evaluate", "--url", server.url, *input_flags, "-o", tmp_path / "out", *flags])))
        return json.loads((tmp_path / "out/results.json").read_text())

    return run_command


@pytest.fixture
def label_flags(image_paths, tmp_path):
    rows = [f"images/{image_path.name},cat;couch" for image_path in image_paths[1:]]
    (path := tmp_path / "labels.csv").write_text(
        "\n".join(["image,objects", "images/00.png,cat;couch;dog", *rows])
    )
    return "--labels", path


@pytest.mark.parametrize(
    ("unsteered", "steered", "expected_outcome"),
    [
        (HALLUCINATED_CAPTION, CORRECT_CAPTION, "better"),
        (HALLUCINATED_CAPTION, "A cat.", "mixed"),
        (HALLUCINATED_CAPTION, "Yes.", "breaks"),
        (HALLUCINATED_CAPTION, SPANISH_CAPTION, "breaks"),
        (HALLUCINATED_CAPTION, "A dog and a cat sit on a sofa.", "unclear"),
        (HALLUCINATED_CAPTION, HALLUCINATED_CAPTION, "unchanged"),
        (CORRECT_CAPTION, HALLUCINATED_CAPTION, "worse"),
    ],
)
def test_the_verdict_needs_no_labels(start_model, run_evaluate, capsys, unsteered, steered, expected_outcome):
    verdict = run_evaluate(start_model(steered, unsteered), "--tasks", "captions")["verdicts"]["default"]
    assert verdict["outcome"] == expected_outcome
    stdout = capsys.readouterr().out
    assert stdout.startswith(verdict["headline"]) and "by the evaluated model itself" in stdout


def test_the_verdict_labels_the_plain_and_steered_values(start_model, run_evaluate):
    verdict = run_evaluate(start_model(CORRECT_CAPTION), "--tasks", "captions")["verdicts"]["default"]
    assert verdict["reasons"] == [
        "Objects judged absent, per completion: plain 1.00, steered 0.00, relative change -100% [-100, -100] "
        "(significant improvement).",
        "Objects judged present, per completion: plain 2.00, steered 2.00, relative change +0% [+0, +0].",
        "Steering changed 12 of 12 completions, introduced a defect in 0 and fixed a defect in 0.",
    ]


@pytest.mark.parametrize(
    ("unsteered", "expected_outcome"),
    [("A dog and a cat on a sofa.", "better"), (HALLUCINATED_CAPTION, "mixed")],
)
def test_an_improvement_must_beat_the_truncation_baseline(
    start_model, run_evaluate, label_flags, unsteered, expected_outcome
):
    server = start_model("A cat on a sofa.", unsteered)
    document = run_evaluate(server, "--tasks", "captions", input_flags=label_flags)
    assert document["verdicts"]["default"]["outcome"] == expected_outcome


@pytest.mark.parametrize(("regressed_count", "expected_outcome"), [(1, "better"), (5, "breaks")])
def test_only_significant_regressions_outweigh_an_improvement_and_all_are_listed_first(
    start_model, run_evaluate, tmp_path, regressed_count, expected_outcome
):
    (prompts_path := tmp_path / "prompts.txt").write_text("Describe <b>it</b>.\n")
    completions = iter(
        [*[CORRECT_CAPTION] * 7, *[f"{CORRECT_CAPTION} <script>1, 2, 3, 4, 5, 6"] * regressed_count]
    )
    server = start_model(lambda body: next(completions, CORRECT_CAPTION))
    document = run_evaluate(server, "--prompts", prompts_path)
    assert [verdict["outcome"] for verdict in document["verdicts"].values()] == [expected_outcome]
    assert document["regression_tests"]["default"]["p_value"] == 0.5**regressed_count
    assert document["control"] is None
    assert document["results"].keys() == {"Judged things", "Your prompts"}
    assert "Broken: counts up" in (tmp_path / "out/replies.jsonl").read_text().splitlines()[0]
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("The excess of regressions") < page.index("<table") < page.index("Broken: counts up")
    assert "<script" not in page and "<b>" not in page and "<dt>broken, mended</dt>" in page


@pytest.mark.parametrize(
    ("steered", "flags", "is_rejected"),
    [(SPANISH_CAPTION, [], False), (SPANISH_CAPTION, ["--no-control"], True), ("Yes.", [], True)],
    ids=["as often as the control", "without the control", "more often than the control"],
)
def test_only_regressions_in_excess_of_a_second_plain_run_count(
    start_endpoint, run_evaluate, label_flags, steered, flags, is_rejected
):
    request_counts = Counter()

    def respond(text, body):
        if body["steering"] is not False:
            return steered
        request_counts[key := json.dumps(body["messages"])] += 1
        if steered != SPANISH_CAPTION:
            return f"{CORRECT_CAPTION} Seed {body['seed']}."
        return HALLUCINATED_CAPTION if request_counts[key] == 1 else SPANISH_CAPTION

    server = start_endpoint(respond, PROFILES)
    document = run_evaluate(server, "--tasks", "captions", *flags, input_flags=label_flags)
    verdict = document["verdicts"]["default"]
    assert (verdict["outcome"] == "breaks") == is_rejected
    assert any("a second plain run changed 12 of 12" in reason for reason in verdict["reasons"]) != bool(
        flags
    )
    assert set(request_counts.values()) == {1 if flags else 2}


def test_a_deterministic_endpoint_repeats_only_a_sample(start_model, run_evaluate, label_flags):
    server = start_model(CORRECT_CAPTION)
    document = run_evaluate(server, "--tasks", "captions", "everyday", input_flags=label_flags)
    plain_count = sum(body["steering"] is False for body in server.bodies)
    assert document["control"] is None and plain_count == document["replies"] + DETERMINISM_CHECK_COUNT


@pytest.mark.filterwarnings("ignore:Glyph")
def test_setting_names_are_sanitized_for_the_terminal(start_model, run_evaluate, capsys):
    run_evaluate(start_model(CORRECT_CAPTION), "--limit", 1, "--setting", "\x1b[2J[red]=true")
    stdout = capsys.readouterr().out
    assert "?[2J[red]" in stdout and "\x1b" not in stdout


def test_each_endpoint_gets_only_its_api_key_and_a_second_run_is_cached(
    start_model, start_endpoint, run_evaluate, monkeypatch, capsys
):
    monkeypatch.setenv("GROUNDSTEER_JUDGE_KEY", "judge")
    server, judge = start_model(CORRECT_CAPTION), start_endpoint(respond_as_judge)
    flags = "--judge", judge.url, "--api-key", "main", "--tasks", "captions"
    document = run_evaluate(server, *flags)
    absent_scores = document["results"]["Judged things"]["judged-absent things per reply"]
    assert (absent_scores["plain"]["value"][0], absent_scores["default"]["difference"]) == (1, [-1, -1, -1])
    assert (server.authorization_headers, judge.authorization_headers) == ({"Bearer main"}, {"Bearer judge"})
    assert "by the judge model mock-model" in capsys.readouterr().out
    request_counts = len(server.bodies), len(judge.bodies)
    assert run_evaluate(server, *flags) == document
    assert (len(server.bodies), len(judge.bodies)) == request_counts


def test_too_few_images_give_no_confidence_interval_or_improvement(start_model, run_evaluate, capsys):
    document = run_evaluate(start_model(CORRECT_CAPTION), "--limit", 3, "--tasks", "captions")
    assert document["verdicts"]["default"]["outcome"] == "too few photos"
    assert "[" not in capsys.readouterr().out


def test_prompt_suite_events_are_counted_by_kind_without_a_tool_parser(
    start_endpoint, run_evaluate, label_flags
):
    respond = build_responder(
        lambda body: "Yes." if body["messages"][0]["role"] == "system" else CORRECT_CAPTION, CORRECT_CAPTION
    )
    server = start_endpoint(lambda text, body: 400 if "tools" in body else respond(text, body), PROFILES)
    flags = "--tasks", "everyday", "--prompts-per-photo", 12, "--limit", 2
    document = run_evaluate(server, *flags, input_flags=label_flags)
    counts = document["by_kind"]["default"]
    assert counts["system prompt"]["turned into a bare yes or no"] == counts["all"]["broken"] == 2
    assert counts["tool call"]["replies"] == 2 and document["judge"] is None


def test_a_seed_is_independent_of_the_setting_and_of_other_images(start_model, run_evaluate, label_flags):
    def collect_seeds(*flags):
        server = start_model(CORRECT_CAPTION)
        run_evaluate(server, "--temperature", 0.7, "--no-control", *flags, input_flags=label_flags)
        return {(json.dumps(body["messages"]), body["seed"]) for body in server.bodies}

    subset_seeds = collect_seeds("--limit", 2, "--tasks", "captions")
    all_seeds = collect_seeds("--tasks", "everyday", "captions")
    assert len(subset_seeds) == 2 and subset_seeds < all_seeds


def test_claims_and_retractions_are_reported(start_model, run_evaluate, label_flags):
    def respond_steered(body):
        assert body["steering"] == {"retract": {}, "trace": True, "claims": True}
        claims = []
        for word, p_absent in (("cat", 0.1), ("dog", 0.9)):
            start = HALLUCINATED_CAPTION.index(word)
            claims.append({"text": word, "start": start, "end": start + len(word), "p_absent": p_absent})
        report = {"claims": claims, "methods": {"retract": {"retractions": 2}}}
        return {"message": {"content": HALLUCINATED_CAPTION}, "steering": report}

    flags = "--tasks", "captions", "--setting", "retract", "--classes", "dog"
    results = run_evaluate(start_model(respond_steered), *flags, input_flags=label_flags)["results"]
    assert results["Claims"]["precision above 0.5"]["retract"]["value"][0] == pytest.approx(1100 / 12)
    assert results["Claims"]["mentions that no claim covers"]["retract"]["value"][0] == pytest.approx(33.3333)
    assert results["Claims, chosen classes"]["recall above 0.7"]["retract"]["value"][0] == 100
    assert results["Captions"]["retractions per reply"]["retract"]["value"][0] == 2


@pytest.fixture
def captured_plots(monkeypatch):
    axes = []
    monkeypatch.setattr(
        "groundsteer.evaluate.report.build_plots",
        lambda results: axes.extend(plots.build_plots(results)) or [],
    )
    return axes


def test_the_chart_and_the_table_show_the_same_truncation_baseline(
    start_model, run_evaluate, label_flags, captured_plots
):
    document = run_evaluate(start_model("A cat."), "--tasks", "captions", input_flags=label_flags)
    curve, baseline_points = (line.get_xydata().round(4).tolist() for line in captured_plots[0].lines[:2])
    scores = document["results"]["Captions"]
    assert baseline_points == [
        [scores[metric][setting]["value"][0] for metric in ("recall", TRUNCATION_BASELINE)]
        for setting in scores["recall"]
    ]
    assert all(point in curve for point in baseline_points)


def test_caption_scores_are_pooled_over_prompts_and_listed_for_each(
    start_model, run_evaluate, label_flags, capsys
):
    server = start_model(lambda body: HALLUCINATED_CAPTION if "Second" in str(body) else CORRECT_CAPTION)
    flags = "--tasks", "captions", "--caption-prompt", "First.", "--caption-prompt", "Second."
    document = run_evaluate(server, *flags, input_flags=label_flags)
    results = document["results"]
    assert (document["caption_prompts"], document["replies"]) == (["First.", "Second."], 24)
    # Steering corrects one of each image's two captions, so no resample of images varies the change.
    assert results["Captions"]["CHAIRs"]["default"]["percent_change"] == [-50, -50, -50]
    by_prompt = {metric: row["default"] for metric, row in results["Captions by prompt"].items()}
    assert by_prompt["CHAIRs: First."]["percent_change"][0] == -100
    assert by_prompt["CHAIRs: Second."]["percent_change"][0] == 0
    assert by_prompt["recall: First."]["value"][0] == 96
    stdout = capsys.readouterr().out
    assert "relative change -50% [-50, -50]" in stdout and "│ -100% [-100, -100]" in stdout


def test_the_curve_joins_the_settings_on_rotated_held_out_prompts(
    start_model, run_evaluate, label_flags, captured_plots
):
    server = start_model(lambda body: "A cat." if "guard" in body["steering"] else CORRECT_CAPTION)
    flags = "--tasks", "captions", "--held-out-prompts", "--prompts-per-photo", 1
    document = run_evaluate(
        server, *flags, "--setting", "guard", "--setting", "retract", input_flags=label_flags
    )
    assert (document["replies"], len(document["results"]["Captions by prompt"])) == (12, 10)
    (curve,) = (line for line in captured_plots[0].lines if line.get_label() == "settings")
    assert curve.get_xydata().round().tolist() == [[48, 0], [96, 0], [100, 92]]


def test_the_dataset_needs_no_other_input(start_model, run_evaluate, coco_mirror, tmp_path):
    document = run_evaluate(
        start_model(CORRECT_CAPTION), "--tasks", "captions", input_flags=("--dataset", "coco")
    )
    assert (document["photos"], document["judge"]) == (12, None)
    assert document["results"]["Captions"]["CHAIRs"]["default"]["value"][0] == pytest.approx(200 / 3)
    records = map(json.loads, (tmp_path / "out/replies.jsonl").read_text().splitlines())
    assert {int(Path(record["image"]).stem) for record in records} == set(range(2, 84, 7))


def test_log_loss_is_measured_or_reported_as_unsupported(start_endpoint, run_evaluate, label_flags, capsys):
    server, server_without_logprobs = (start_endpoint(lambda text, body: CORRECT_CAPTION) for _ in range(2))
    server.extra_fields = {"prompt_logprobs": [None] * 9 + [{"1": {"logprob": -1}}, {"2": {"logprob": -2}}]}
    flags = "--tasks", "log-loss", "--limit", 1
    results = run_evaluate(server, *flags, input_flags=label_flags)["results"]
    assert results["Captions"]["log-loss"]["plain"]["value"] == [1.5, None, None]
    run_evaluate(server_without_logprobs, *flags, input_flags=label_flags)
    assert "There is no log-loss" in capsys.readouterr().out


def test_only_the_images_in_a_pope_file_are_evaluated(start_endpoint, run_evaluate, tmp_path):
    (pope_path := tmp_path / "pope.json").write_text(
        '{"image": "03.png", "text": "Is there a dog?", "label": "yes"}'
    )
    results = run_evaluate(server := start_endpoint(respond_as_judge), "--pope", pope_path)["results"]
    assert results["POPE pope (1 questions)"]["present objects denied"]["plain"]["value"][0] == 100
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "random"], "needs complete labels"),
        (["--caption-prompt", " "], "--caption-prompt is empty"),
        (["--judge-model", "big"], "needs --judge"),
        (["--setting", "guard"], "not a groundsteer server"),
        (["--api-key", "clé"], "Invalid API key"),
        (["--setting", 'nan={"guard": {"alpha": NaN}}'], "Cannot encode the request"),
    ],
)
def test_invalid_flags_exit_with_an_error_message(start_endpoint, run_evaluate, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_evaluate(start_endpoint(respond_as_judge), "--limit", 1, *flags)


def test_evaluate_imports_neither_torch_nor_vllm(start_model, label_flags, tmp_path):
    script = (
        "import sys; from groundsteer.cli import main; main(sys.argv[1:]); "
        "assert not (modules := {'torch', 'vllm'} & sys.modules.keys()), modules"
    )
    url = start_model(CORRECT_CAPTION).url
    flags = "--url", url, "--judge", url, *label_flags, "--limit", 2, "-o", tmp_path / "out"
    process = subprocess.run(
        [sys.executable, "-c", script, "evaluate", *map(str, flags)],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "out/report.html").exists()
