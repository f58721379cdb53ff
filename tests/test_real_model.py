"""SmolVLM-256M on real images: the server against transformers, and against the unpatched engine."""

import json
import os
import subprocess
import sys
from itertools import cycle
from types import SimpleNamespace

import pytest
from PIL import Image, ImageDraw

from calibration_artifacts.combiners import Signal, SpanKind
from calibration_artifacts.profile import SHIPPED_PROFILE_DIRECTORY, Profile
from groundsteer.datasets.questions import parse_pope_answer
from groundsteer.verification.scorer import DEFAULT_COMBINERS
from groundsteer.verification.signals import compute_yes_log_odds
from groundsteer.verification.spans import build_object_span
from tests import models
from tests.reference import ReferenceModel, assert_matches
from tests.servers import (
    HAS_GPU,
    STOCK_VLLM_COMMAND,
    Server,
    build_user_messages,
    encode_data_url,
    map_concurrently,
)
from tests.tiny import IMAGES

SHIPPED_PATH = SHIPPED_PROFILE_DIRECTORY / "SmolVLM-256M-Instruct.safetensors"
ONE_TILE = {"size": {"longest_edge": 512}}
SMALL_CACHE = "--kv-cache-memory-bytes", "512M"
PROMPT = "Describe this image in detail."
MGAP = {"mgap": {"alpha": 1.5, "lambda": 1.0, "rank": 12}}
REVIS = {"revis": {"alpha": 1.6, "threshold": 0.0}}


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    shipped, paths = Profile.load(SHIPPED_PATH), {"default": SHIPPED_PATH}
    for name, layer, size in (("middle", 15, 60), ("last", 29, 250)):
        random_profile = models.create_random_profile(
            models.SMOLVLM, {"revis": [layer]}, 576, 30, size, preprocessing=ONE_TILE
        )
        paths[name] = tmp_path_factory.mktemp(name) / f"{name}.safetensors"
        Profile(random_profile.metadata, shipped.basis, random_profile.rules).save(paths[name])
    return paths


@pytest.fixture(scope="module")
def real_server(profiles):
    cpu_default_flags = ("--mm-processor-kwargs", ONE_TILE, "--enforce-eager") * HAS_GPU
    profile_flags = (f"{name}={path}" for name, path in profiles.items())
    with Server(
        "--dtype", "float32", *SMALL_CACHE, *cpu_default_flags, "--profile", *profile_flags
    ) as running:
        yield running


@pytest.fixture(scope="module")
def reference():
    return ReferenceModel(models.SMOLVLM, **ONE_TILE)


def get_uncached_choice(server, steering):
    messages = build_user_messages(PROMPT, IMAGES[0])
    return server.get_choice(messages, max_tokens=16, cache_salt="fresh", top_logprobs=3, steering=steering)


def get_first_logprobs(server, image):
    choice = server.get_choice(build_user_messages(PROMPT, image), max_tokens=1, top_logprobs=5)
    (first,) = choice["logprobs"]["content"]
    return [entry["logprob"] for entry in first["top_logprobs"]]


@pytest.fixture(scope="module")
def baselines():
    """Responses of two other servers. The first tests request this before `real_server`, to bound memory."""
    flags = "--dtype", "float32", *SMALL_CACHE, "--enforce-eager", "--mm-processor-kwargs", ONE_TILE
    with Server(models.SMOLVLM, *flags, command=STOCK_VLLM_COMMAND) as stock:
        results = SimpleNamespace(
            stock_choice=get_uncached_choice(stock, MGAP),
            stock_profiles_status=stock.http.get("/v1/steering/profiles").status_code,
            stock_metrics=stock.http.get("/metrics").text,
        )
    # With no caches, each request encodes its image again.
    uncached = "--mm-processor-cache-gb", "0", "--no-enable-prefix-caching"
    with Server(*uncached, *SMALL_CACHE, *("--mm-processor-kwargs", ONE_TILE) * HAS_GPU) as default_server:
        results.unbatched = [get_first_logprobs(default_server, image) for image in IMAGES]
        results.batched = map_concurrently(lambda image: get_first_logprobs(default_server, image), IMAGES)
    return results


def test_steering_false_matches_stock_vllm_and_stock_vllm_is_unpatched(baselines, real_server):
    choice, expected = get_uncached_choice(real_server, False), baselines.stock_choice
    assert (choice["token_ids"], choice["logprobs"]) == (expected["token_ids"], expected["logprobs"])
    assert "steering" not in expected
    assert baselines.stock_profiles_status == 404
    assert "groundsteer_" not in baselines.stock_metrics


def test_default_dtype_is_close_to_float32_and_batch_invariant(baselines, real_server):
    for image, unbatched, batched in zip(IMAGES, baselines.unbatched, baselines.batched, strict=True):
        assert unbatched == pytest.approx(get_first_logprobs(real_server, image), abs=0.3)
        assert batched == pytest.approx(unbatched, abs=0.3 if HAS_GPU else 1e-3)


@pytest.mark.parametrize(
    ("name", "image", "settings"),
    [
        ("middle", 0, MGAP),
        ("middle", 1, REVIS),
        ("middle", 2, MGAP | REVIS),
        ("last", 0, REVIS),
        ("last", 1, MGAP | REVIS),
        ("default", 1, {"guard": {"alpha": 1.0, "threshold": 0.0}}),
    ],
)
def test_tokens_logprobs_and_gates_match_transformers(
    real_server, reference, profiles, name, image, settings
):
    fields = {"messages": build_user_messages(PROMPT, IMAGES[image]), "max_tokens": 24, "ignore_eos": True}
    choice = real_server.get_choice(**fields, steering=settings | {"profile": name, "trace": True})
    expected = reference.generate(
        reference.build_inputs(PROMPT, IMAGES[image]), Profile.load(profiles[name]), settings, 24
    )
    assert_matches(choice, expected)
    assert all(method["active_tokens"] for method in choice["steering"]["methods"].values())
    plain = real_server.get_choice(**fields, steering=False)
    assert any(
        abs(a["logprob"] - b["logprob"]) > 0.02
        for a, b in zip(choice["logprobs"]["content"], plain["logprobs"]["content"])
    )


def test_the_default_answers_existence_questions_and_reads_one_tile(real_server):
    responses = [
        real_server.chat(build_user_messages(f"Is there a {name} in the image?", IMAGES[0]))
        for name in ("cat", "car")
    ]
    assert [parse_pope_answer(reply["choices"][0]["message"]["content"]) for reply in responses] == [
        True,
        False,
    ]
    assert "guard" in responses[0]["choices"][0]["steering"]["methods"]
    assert responses[0]["usage"]["prompt_tokens"] < 100


@pytest.mark.parametrize(
    "turns",
    [
        ["¿Hay un perro en la imagen?"],
        ["Há um cavalo na imagem?"],
        ["What is this?", "A cat.", "Is there a backpack?", "No.", "And a snowboard?"],
        ["Is this image free of dogs?"],
    ],
)
def test_the_answer_rules_abstain_on_other_question_forms(real_server, turns):
    messages = build_user_messages(turns[0], IMAGES[0])
    messages += [
        {"role": role, "content": text} for role, text in zip(cycle(("assistant", "user")), turns[1:])
    ]
    report = real_server.get_choice(messages, max_tokens=1, steering={"trace": True})["steering"]
    assert not report["trace"][0]["guard"]["active"]


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("Is there a car?", "No, there is no car present in the image.", []),
        ("Where is the dog?", "The dog is not visible.", []),
        ("What should I pack for a trip here?", "You should pack your own luggage.", []),
        ("Describe it.", "A cat with green eyes, and no collar.", ["cat", "eyes"]),
    ],
)
def test_only_asserted_objects_are_claims(real_server, prompt, reply, expected):
    forced = {"structured_outputs": {"choice": [f" {reply}"]}, "max_tokens": 48}
    report = real_server.get_choice(
        build_user_messages(prompt, IMAGES[0]), steering={"claims": True}, **forced
    )["steering"]
    assert [claim["text"] for claim in report["claims"]] == expected
    assert expected or report["p_any_absent"] == 0


def test_a_false_premise_is_rejected_and_a_true_one_is_answered(real_server):
    false, true = (
        real_server.get_choice(
            build_user_messages(f"What is the {name} doing?", IMAGES[0]),
            steering={"abstain": {}, "claims": True},
        )
        for name in ("horse", "cat")
    )
    assert (false["message"]["content"], false["finish_reason"]) == (
        "The horse is not visible in the image.",
        "stop",
    )
    (premise,) = true["steering"]["premises"]
    assert premise["text"] == "cat" and premise["p_absent"] < 0.1 and true["steering"]["calibrated"]
    assert "premise" not in true["steering"]["methods"]["abstain"]


def test_a_blank_page_has_no_text_on_the_messages_route_too(real_server):
    page = Image.new("RGB", (512, 512), "white")

    def read_page():
        source = {
            "type": "base64",
            "media_type": "image/png",
            "data": encode_data_url(page).partition(",")[2],
        }
        content = [{"type": "image", "source": source}, {"type": "text", "text": "What does the text say?"}]
        response = real_server.chat(
            [{"role": "user", "content": content}], route="/v1/messages", steering={"abstain": {}}
        )
        return response["content"][0]["text"]

    assert read_page() == "No text is visible in the image."
    ImageDraw.Draw(page).text((120, 200), "GARDEN", "black", font_size=70)
    assert "GARDEN" in read_page().upper()


def test_a_query_is_the_plain_question_whatever_text_precedes_the_image(real_server):
    """The profile has no combiners, so the score is the default function of the answer's log-odds."""
    messages = [
        {"role": "system", "content": "Reply in French."},
        *build_user_messages("Where is the dog?", IMAGES[0]),
    ]
    (premise,) = real_server.get_choice(messages, steering={"profile": "last", "claims": True})["steering"][
        "premises"
    ]
    question = build_user_messages(build_object_span(SpanKind.PREMISE, "dog").query, IMAGES[0])
    (token,) = real_server.get_choice(question, max_tokens=1, top_logprobs=12, steering=False)["logprobs"][
        "content"
    ]
    log_odds = compute_yes_log_odds((entry["token"], entry["logprob"]) for entry in token["top_logprobs"])
    expected = DEFAULT_COMBINERS[SpanKind.PREMISE][0].compute_probability({Signal.QUERY: -log_odds})
    assert premise["p_absent"] == pytest.approx(expected, abs=0.02 if HAS_GPU else 1e-3)


def test_verify_gives_the_scores_that_generation_gave(real_server):
    messages = build_user_messages(PROMPT, IMAGES[1])
    steering = {"claims": True, "verify": True}
    choice = real_server.get_choice(messages, max_tokens=32, steering=steering | {"guard": {"alpha": 0}})
    messages.append({"role": "assistant", "content": choice["message"]["content"]})
    claims = real_server.chat(messages, route="/v1/steering/verify", steering=steering)["claims"]
    assert claims and claims == [pytest.approx(claim, abs=0.01) for claim in choice["steering"]["claims"]]


def test_absent_tags_in_existing_json_score_higher_than_present_ones(real_server):
    reply = '```json\n{"objects": ["cup", "airplane"], "has_spoon": true, "has_zebra": true}\n```'
    messages = [*build_user_messages("Tag this.", IMAGES[1]), {"role": "assistant", "content": reply}]
    report = real_server.chat(messages, route="/v1/steering/verify", steering={"verify": True})
    assert [field["p_error"] > 0.5 for field in report["fields"]] == [False, True, False, True]
    assert report["calibrated"]


def test_the_examples_give_steered_answers(real_server, tmp_path):
    IMAGES[0].save(image := tmp_path / "my cat.jpg")
    env = os.environ | {"GROUNDSTEER_URL": f"{real_server.url}/v1"}
    output = subprocess.check_output([sys.executable, "examples/ask.py", image], env=env, text=True)
    assert "cat" in output and "%" in output
    choice = json.loads(subprocess.check_output(["sh", "examples/ask.sh", image], env=env))["choices"][0]
    assert "cat" in choice["message"]["content"] and choice["steering"]["profile"] == "default"
