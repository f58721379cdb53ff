"""The tasks `tags`, `fields`, `premises` and `claims`, against mock endpoints with known scores."""

import json
import re

import pytest

from groundsteer.cli import main

TAG_REPLY = '{"objects": ["cat", "dog", "dogs", "sky", "man", "sofa"]}'
FIELD_REPLY = '{"store/name": "Café \\"Z\\"", "total": "900", "date": "1/2/2020", "tax": null}'
FIELD_LABELS = {"store/name": "CAFÉ Z", "total": 9.0, "date": None, "tax": None}
CAPTION = "A man, a cat, a dog, a sofa and a dog."
PROBS = {"cat": 0.2, "dog": 0.9, "dogs": 0.0, "sky": 0.5, "man": 0.0, "sofa": None}
FIELD_PROBS = {"/store~1name": 0.3, "/total": 0.2, "/date": 0.8}
LOGPROBS = {"cat": -2.0, "dog": -1.0, "900": -3.0}


def build_choice(text, **report):
    tokens = [*re.findall(r"\w+|\W", text), "<end>"]
    logprobs = [{"token": token, "logprob": LOGPROBS.get(token, -0.5)} for token in tokens]
    return {"message": {"content": text}, "logprobs": {"content": logprobs}, "steering": report}


def build_responder(calibrated):
    def respond(text, body):
        steering = body["steering"]
        if steering is False or "abstain" not in steering:
            return CAPTION
        assert steering["abstain"] == {"threshold": 1}
        probs = PROBS | ({"sofa": 0.95} if steering.get("verify") else {})
        if body["max_tokens"] == 1:
            # The premise "dog" is never reported, and "cell phone" is reported as its head noun.
            name = re.findall(r"\w+", text)[-1]
            premises = [] if name == "dog" else [{"text": name, "p_absent": 0.7 if name == "phone" else 0.1}]
            return build_choice("A", calibrated=calibrated, claims=[], premises=premises)
        if steering.get("claims"):
            claims = [
                {"text": match[0], "start": match.start(), "end": match.end(), "p_absent": probs[match[0]]}
                for match in re.finditer("|".join(probs), CAPTION)
            ]
            return build_choice(CAPTION, calibrated=calibrated, claims=claims)
        reply, field_probs = FIELD_REPLY, FIELD_PROBS
        if "objects" in body["response_format"]["json_schema"]["schema"]["properties"]:
            reply = TAG_REPLY
            field_probs = {f"/objects/{index}": prob for index, prob in enumerate(probs.values())}
        fields = [{"pointer": pointer, "p_error": prob} for pointer, prob in field_probs.items()]
        return build_choice(reply, calibrated=calibrated, fields=fields)

    return respond


@pytest.fixture
def mock_server(start_endpoint):
    return start_endpoint(build_responder(calibrated=True), [{"id": "default"}])


@pytest.fixture
def run_evaluate(tmp_path):
    def run_command(server, *flags):
        main(list(map(str, ["evaluate", "--url", server.url, "-o", tmp_path / "out", *flags])))
        return json.loads((tmp_path / "out/results.json").read_text())

    return run_command


@pytest.fixture
def label_path(image_paths, tmp_path):
    """The last image only adds `dog` and `cell phone` to the labelled classes."""
    rows = [f"images/{path.name},cat;couch;person" for path in image_paths[:-1]]
    rows.append(f"images/{image_paths[-1].name},dog;cell phone")
    (path := tmp_path / "labels.csv").write_text("\n".join(["image,objects", *rows]))
    return path


@pytest.fixture
def field_path(image_paths, tmp_path):
    lines = [json.dumps({"image": path.name, "fields": FIELD_LABELS}) for path in image_paths]
    (path := tmp_path / "fields.jsonl").write_text("\n".join(lines))
    return path


def get_column(document, title, column):
    table = document["results"][title]
    return {metric: cells[column]["value"][0] for metric, cells in table.items() if column in cells}


def read_values(tmp_path):
    return list(map(json.loads, (tmp_path / "out/values.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("task", ["tags", "claims"])
def test_each_class_counts_once_beside_the_baseline(mock_server, run_evaluate, label_path, task):
    document = run_evaluate(mock_server, "--labels", label_path, "--limit", 2, "--tasks", task)
    title = f"{task.capitalize()}, without person"
    expected = {
        "values": 6,
        "unscored values": 2,
        "error rate": 33.3333,
        "AUC": 1,
        "AUC minus baseline": 0.5,
        "expected calibration error": 0.15,
        "errors removed at 0.5": 100,
        "correct values kept at 0.5": 100,
    }
    assert expected.items() <= get_column(document, title, "default").items()
    verified = get_column(document, title, "verify")
    assert (verified["AUC"], verified["unscored values"], verified["correct values kept at 0.5"]) == (
        0.5,
        0,
        50,
    )
    baseline = get_column(document, title, "default: logprob baseline")
    assert baseline["AUC"] == 0.5 and "expected calibration error" not in baseline
    assert get_column(document, f"{task.capitalize()}, with person", "default")["values"] == 8
    assert document["verdicts"] == {} and len(mock_server.bodies) == 4


def test_fields_need_no_other_input_and_resume(mock_server, run_evaluate, field_path, tmp_path, capsys):
    document = run_evaluate(mock_server, "--fields", field_path)
    assert list(document["results"]) == ["Fields"]
    expected = {
        "values": 36,
        "AUC": 0.5,
        "AUC, invented": 1,
        "AUC, misread": 0,
        "invented values removed, keeping 90% of correct ones": 100,
        "errors removed at 0.5": 50,
    }
    assert expected.items() <= get_column(document, "Fields", "default").items()
    assert document["results"]["Fields"]["AUC, misread"]["verify: logprob baseline"]["value"] == [1, 1, 1]
    total = read_values(tmp_path)[1]
    expected = {"value": "900", "expected": "9.0", "label": "misread", "probability": 0.2, "mean_logprob": -3}
    assert expected.items() <= total.items() and total["reply"] == FIELD_REPLY
    assert (tmp_path / "out/report.html").read_text().count("data:image/svg") == 1
    assert "no verdict" not in capsys.readouterr().out
    resumed = run_evaluate(mock_server, "--fields", field_path, "--images", tmp_path / "images", "--limit", 2)
    assert resumed["photos"] == 2 and len(mock_server.bodies) == 24


def test_an_unreported_premise_is_not_caught(mock_server, run_evaluate, label_path, tmp_path, capsys):
    document = run_evaluate(mock_server, "--labels", label_path, "--tasks", "premises")
    assert list(document["results"]["Premises, with person"]["AUC"]) == ["verify"]
    scores, values = get_column(document, "Premises, with person", "verify"), read_values(tmp_path)
    assert scores["values"] == 48
    assert scores["unscored values"] == sum(value["name"] == "dog" for value in values) > 0
    for split in ("random", "adversarial"):
        caught_count = sum((value["label"], value["name"]) == (split, "cell phone") for value in values)
        recall = scores[f"false premises caught at 5% false alarms, {split}"]
        assert recall == pytest.approx(100 * caught_count / 12, abs=1e-3) and recall > 0
    assert "no logprob baseline" in capsys.readouterr().out


def test_a_server_without_a_profile_gets_one_setting(start_endpoint, run_evaluate, label_path, capsys):
    server = start_endpoint(build_responder(calibrated=False), [])
    document = run_evaluate(server, "--labels", label_path, "--limit", 2, "--tasks", "tags", "fields")
    assert list(document["results"]["Tags, with person"]["AUC"]) == ["verify", "verify: logprob baseline"]
    assert len(server.bodies) == 4 and "`calibrated: false`" in capsys.readouterr().out


def test_a_truncated_reply_contributes_its_complete_values(start_endpoint, run_evaluate, field_path, capsys):
    choice = build_choice(FIELD_REPLY[:40], calibrated=False, fields=[]) | {"finish_reason": "length"}
    document = run_evaluate(
        start_endpoint(lambda text, body: choice, []), "--fields", field_path, "--limit", 2
    )
    scores = get_column(document, "Fields", "verify")
    assert (scores["values"], scores["unscored values"], scores["AUC"]) == (2, 2, None)
    assert "2 of the 2 replies" in capsys.readouterr().out


def test_rendered_documents_are_the_default_input(start_endpoint, run_evaluate):
    server = start_endpoint(lambda text, body: build_choice("", calibrated=False), [])
    document = run_evaluate(server, "--tasks", "fields", "--limit", 3)
    assert (
        document["value_prompts"] == {"fields": 3} and get_column(document, "Fields", "verify")["values"] == 0
    )


def test_value_tasks_run_only_on_request_and_change_no_other_result(
    mock_server, run_evaluate, label_path, field_path, tmp_path
):
    flags = "--labels", label_path, "--limit", 1
    expected = run_evaluate(mock_server, *flags)
    assert not (tmp_path / "out/values.jsonl").exists()
    document = run_evaluate(mock_server, *flags, "--fields", field_path)
    assert document.pop("value_prompts") == {"fields": 1} and document["results"].pop("Fields")
    assert document == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "tags", "claims"], "--tasks claims tags needs complete labels"),
        (["--tasks", "fields"], "needs --fields FILE"),
        (["--fields", "FIELDS", "--setting", "guard"], "--setting has no effect"),
        (["--fields", "FIELDS"], "needs a groundsteer server"),
    ],
)
def test_invalid_input_exits_with_an_error_message(start_endpoint, run_evaluate, field_path, flags, message):
    flags = [field_path if flag == "FIELDS" else flag for flag in flags]
    with pytest.raises(SystemExit, match=message):
        run_evaluate(
            start_endpoint(lambda text, body: "{}"), "--images", field_path.parent / "images", *flags
        )
