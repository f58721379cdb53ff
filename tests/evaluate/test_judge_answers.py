"""The judge labels only clear answers, and works with hosted endpoints."""

import base64
import io
import json
import sqlite3
from contextlib import closing

import pytest
from PIL import Image

from groundsteer.cli import main
from groundsteer.evaluate.client import EndpointError
from groundsteer.evaluate.judge import TEXT_ANSWER_LOG_ODDS, RemoteJudge

BLOCKED_CHOICE = {"message": None, "finish_reason": "content_filter"}


def make_choice(content, finish_reason="stop", top_tokens=(), **message):
    top_logprobs = [{"token": token, "logprob": -1.0 - rank} for rank, token in enumerate(top_tokens)]
    return {
        "message": {"content": content, **message},
        "finish_reason": finish_reason,
        "logprobs": {"content": [{"top_logprobs": top_logprobs}]},
    }


@pytest.fixture
def create_judge(tmp_path):
    return lambda server, model=None: RemoteJudge(server.url, None, model, tmp_path / "cache.sqlite")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("I don't see a bench", -TEXT_ANSWER_LOG_ODDS),
        ("There isn't a bench", -TEXT_ANSWER_LOG_ODDS),
        ("There are two benches.", TEXT_ANSWER_LOG_ODDS),
        ("There is a chair.", None),
        ("I'm sorry, I can't help with that", None),
        ("", None),
        (make_choice("There is a bench-like", "length"), None),
        (make_choice("Yes, there is a bench on the", "length"), TEXT_ANSWER_LOG_ODDS),
        (
            make_choice([{"type": "thinking", "thinking": []}, {"type": "text", "text": "No."}]),
            -TEXT_ANSWER_LOG_ODDS,
        ),
        (BLOCKED_CHOICE, None),
        ((200, {"choices": []}), None),
        ((400, {"error": {"code": "content_filter"}}), None),
    ],
)
def test_only_a_clear_answer_is_labelled(start_endpoint, create_judge, image_paths, response, expected):
    server = start_endpoint(lambda text, body: response)
    for _ in ("first run", "resumed run"):
        judge = create_judge(server)
        assert judge.query_log_odds([(image_paths[0], "bench")]) == [expected]
        assert judge.unlabelled_count == (expected is None)


@pytest.mark.parametrize("first_token", ["Okay", "Yes"])
@pytest.mark.parametrize("has_parser", [True, False])
def test_reasoning_is_not_an_answer(start_endpoint, create_judge, image_paths, first_token, has_parser):
    def respond(text, body):
        reasoning = first_token if "bench" in text else "Hmm"
        top_tokens = reasoning, " Yes", "No"
        finish_reason, content = ("length", "") if "max_tokens" in body else ("stop", "No.")
        if has_parser:
            return make_choice(content, finish_reason, top_tokens, reasoning=reasoning)
        return make_choice(reasoning + (content and f"</think>{content}"), finish_reason, top_tokens)

    judge = create_judge(start_endpoint(respond))
    assert (
        judge.query_log_odds([(image_paths[0], "bench"), (image_paths[0], "dog")])
        == [-TEXT_ANSWER_LOG_ODDS] * 2
    )


def test_a_blocked_prompt_is_retried_on_resume(start_endpoint, create_judge, image_paths, tmp_path):
    pairs, server = [(image_paths[0], "bench")], start_endpoint(lambda text, body: BLOCKED_CHOICE)
    assert create_judge(server).query_log_odds(pairs) == [None]
    server.respond = lambda text, body: "Yes."
    assert create_judge(server).query_log_odds(pairs) == [TEXT_ANSWER_LOG_ODDS]
    with closing(sqlite3.connect(tmp_path / "cache.sqlite", autocommit=True)) as cache:
        cache.execute("UPDATE replies SET reply = ?", [json.dumps({"choices": [{"index": 0}]})])
    assert create_judge(server).query_log_odds(pairs) == [TEXT_ANSWER_LOG_ODDS]


@pytest.mark.parametrize("image_count", [12, 200])
def test_a_judge_without_clear_answers_stops_the_run(start_endpoint, create_judge, tmp_path, image_count):
    paths = [tmp_path / f"{index}.png" for index in range(image_count)]
    for index, path in enumerate(paths):
        Image.new("L", (8, 8), index).save(path)
    judge = create_judge(start_endpoint(lambda text, body: "I cannot view images."))
    with pytest.raises(EndpointError, match=r"only 0 of \d+ questions.*cannot view images"):
        judge.query_log_odds([(path, "bench") for path in paths])
    assert judge.answer_count < 100


def test_every_server_error_is_retried(start_endpoint, create_judge, image_paths):
    statuses = iter([529, 520, 501, 599])
    judge = create_judge(start_endpoint(lambda text, body: next(statuses, "Yes.")))
    assert judge.query_log_odds([(image_paths[0], "bench")]) == [TEXT_ANSWER_LOG_ODDS]


@pytest.mark.parametrize("status", [401, 404, 500])
def test_a_named_model_needs_only_chat_completions(start_endpoint, create_judge, image_paths, status):
    server = start_endpoint(lambda text, body: "Yes.")
    server.models, server.missing_route_status = None, status
    for fingerprint in ("fp_1", "fp_2"):
        server.bodies.clear()
        server.extra_fields = {"system_fingerprint": fingerprint}
        assert create_judge(server, "named").query_log_odds([(image_paths[0], "bench")]) == [
            TEXT_ANSWER_LOG_ODDS
        ]
    assert "/v1/models" not in server.get_paths
    assert [body["messages"][0]["content"][-1]["text"] for body in server.bodies] == ["Hello."]


def test_an_invalid_api_key_is_reported_before_any_question(start_endpoint, create_judge):
    with pytest.raises(EndpointError, match="Check the API key"):
        create_judge(start_endpoint(lambda text, body: 401), "named").fetch_model_name()


@pytest.mark.parametrize(
    ("file_format", "expected_format"),
    [("TIFF", "PNG"), ("BMP", "PNG"), ("HEIF", "JPEG"), ("AVIF", "JPEG"), ("WEBP", "WEBP"), ("GIF", "GIF")],
)
def test_only_portable_formats_are_sent(start_endpoint, create_judge, tmp_path, file_format, expected_format):
    Image.new("RGB", (64, 48), "red").save(path := tmp_path / "misnamed.jpg", file_format)
    create_judge(server := start_endpoint(lambda text, body: "Yes.")).query_log_odds([(path, "bench")])
    header, payload = server.bodies[0]["messages"][0]["content"][0]["image_url"]["url"].split(",")
    image = Image.open(io.BytesIO(base64.b64decode(payload)))
    assert header == f"data:image/{expected_format.lower()};base64"
    assert (image.format, image.size) == (expected_format, (64, 48))


def test_evaluate_reads_heic_and_reports_unlabelled_answers(start_endpoint, tmp_path, capsys):
    def respond(text, body):
        if not text.startswith("Is there"):
            return "A cat sits on a sofa with a dog."
        return "I can't help with that." if "sofa" in text else "No." if "dog" in text else "Yes."

    for index in range(2):
        Image.new("RGB", (64, 48), 99 * index).save(tmp_path / f"{index}.HEIC")
    options = "--images", str(tmp_path), "-o", str(tmp_path / "out"), "--tasks", "captions"
    main(["evaluate", "--url", start_endpoint(respond).url, *options])
    document = json.loads((tmp_path / "out/results.json").read_text())
    scores = document["results"]["Judged things"]
    assert (document["judge_unlabelled"], document["judge_questions"]) == (2, 6)
    for label in ("judged-absent", "judged-present", "unlabelled"):
        assert scores[f"{label} things per reply"]["plain"]["value"][0] == 1
    assert "2 of the judge's 6 answers" in capsys.readouterr().out
