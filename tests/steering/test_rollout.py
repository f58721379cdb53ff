"""--default-steering, model aliases and --steer-share, through a running server."""

import os

import pytest

from groundsteer.cli import main
from groundsteer.steering.rollout import Arm, Rollout
from tests.reference import assert_matches
from tests.servers import Server, build_user_messages, map_concurrently
from tests.tiny import DEFAULT_STEERING, TEXTS, THUMBNAILS

MESSAGES = build_user_messages(TEXTS[0], THUMBNAILS[0])
USERS = [f"user {index}" for index in range(24)]


def get_token_ids(steps):
    return [step["id"] for step in steps]


@pytest.fixture(scope="module")
def unsteered_steps(tiny_model):
    return tiny_model.generate_expected(TEXTS[0], THUMBNAILS[:1], "middle", {}, 8)


def test_arm_is_sticky_by_user_and_monotonic_in_the_steered_fraction():
    users = [{"user": f"u{index}"} for index in range(4000)]
    small_cohort, large_cohort = (
        {body["user"] for body in users if Rollout(None, fraction).assign_arm(body) is Arm.STEERED}
        for fraction in (0.1, 0.5)
    )
    assert small_cohort < large_cohort and (len(small_cohort), len(large_cohort)) == pytest.approx(
        (400, 2000), abs=80
    )
    assert all(
        Rollout(None, 0.1).assign_arm({"safety_identifier": name}) is Arm.STEERED for name in small_cohort
    )
    assert {Rollout(None, 0.5).assign_arm({"user": None}) for _ in range(60)} == set(Arm)


def test_each_arm_returns_its_completion_and_updates_its_metrics(tiny_model, rollout_server, unsteered_steps):
    def get_arm_metrics():
        names = "replies_total", "reply_tokens_sum", "reply_seconds_count", "flagged_claims_total"
        return {
            arm: [rollout_server.get_metric(f"groundsteer_arm_{name}", arm=arm) for name in names]
            for arm in Arm
        }

    steered_steps = tiny_model.generate_expected(TEXTS[0], THUMBNAILS[:1], "middle", DEFAULT_STEERING, 8)
    arms, initial_metrics = (
        [Rollout(None, 0.5).assign_arm({"user": name}) for name in USERS],
        get_arm_metrics(),
    )
    assert get_token_ids(steered_steps) != get_token_ids(unsteered_steps) and set(arms) == set(Arm)
    for arm, choice in zip(
        arms, map_concurrently(lambda name: rollout_server.get_choice(MESSAGES, user=name), USERS)
    ):
        assert choice["token_ids"] == get_token_ids(steered_steps if arm is Arm.STEERED else unsteered_steps)
        assert ("steering" in choice) == (arm is Arm.STEERED) and "claims" not in choice.get("steering", {})
    for arm, settings in ((Arm.STEERED, DEFAULT_STEERING), (Arm.PLAIN, {"guard": {"alpha": 0}})):
        claims = rollout_server.get_choice(MESSAGES, steering=settings | {"claims": True})["steering"][
            "claims"
        ]
        num_flagged = sum(claim["p_absent"] > 0.5 for claim in claims)
        num_completions = arms.count(arm)
        increments = [end - start for end, start in zip(get_arm_metrics()[arm], initial_metrics[arm])]
        assert increments == [
            num_completions,
            8 * num_completions,
            num_completions,
            num_flagged * num_completions,
        ]


def test_request_steering_overrides_the_default_and_the_alias(rollout_server, unsteered_steps):
    for name in USERS[:6]:
        assert_matches(rollout_server.get_choice(MESSAGES, user=name, steering=False), unsteered_steps)
        report = rollout_server.get_choice(MESSAGES, user=name, steering=True, model="mine:plain")["steering"]
        assert list(report["methods"]) == ["guard"]
    assert_matches(rollout_server.get_choice(MESSAGES, steering=False, model="mine:middle"), unsteered_steps)
    assert (
        rollout_server.get_choice(MESSAGES, steering={"mgap": {}}, model="mine:ends")["steering"]["profile"]
        == "ends"
    )


@pytest.mark.parametrize("name", ["mine", "org/mine:7b"])
def test_aliases_are_listed_and_served_under_every_name(rollout_server, unsteered_steps, name):
    model_ids = [card["id"] for card in rollout_server.http.get("/v1/models").json()["data"]]
    assert model_ids[:2] == ["mine", "org/mine:7b"]
    assert {f"{name}:{variant}" for variant in ("plain", "watch", "middle", "ends")} <= set(model_ids)
    assert_matches(rollout_server.get_choice(MESSAGES, model=f"{name}:plain"), unsteered_steps)
    watch_choice = rollout_server.get_choice(MESSAGES, model=f"{name}:watch")
    assert watch_choice["token_ids"] == get_token_ids(unsteered_steps)
    assert (
        watch_choice["steering"]["methods"].keys() == DEFAULT_STEERING.keys()
        and "claims" in watch_choice["steering"]
    )
    assert rollout_server.get_choice(MESSAGES, model=f"{name}:middle") == rollout_server.get_choice(
        MESSAGES, steering=True
    )
    assert rollout_server.post(MESSAGES, model=f"{name}:other").status_code == 404
    assert rollout_server.http.post("/tokenize", json={"model": f"{name}:watch", "prompt": "Hi"}).is_success


def test_model_is_unsteered_until_a_profile_is_added(tiny_model, unsteered_steps, tmp_path):
    flags = "--profile-dir", tmp_path, "--profile-layers", "all", "--max-model-len", "512"
    with Server(tiny_model.model, "--dtype", "float32", *flags) as server:
        assert server.log.count("groundsteer calibrate") == 1
        assert_matches(server.get_choice(MESSAGES), unsteered_steps)
        assert "no profile" in server.post(MESSAGES, steering=True).json()["error"]["message"]
        tiny_model.profiles["middle"].save(tmp_path / "first.safetensors")
        server.wait_for_profile("first", tiny_model.profiles["middle"])
        assert server.get_choice(MESSAGES)["steering"]["profile"] == "first"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--default-steering", "yes"], "true, false or a JSON object"),
        (["--default-steering", '{"guard": {"alpha": 99}}'], "steering.guard.alpha"),
        (["--default-steering", '{"profile": "other"}'], "no such profile"),
        (["--profile-layers", "2"], "--profile-dir"),
        (["--profile-dir", ".", "--profile-layers", "4"], "from 0 to 3"),
        (["--profile-dir", "missing"], "missing"),
    ],
)
def test_invalid_flags_fail_at_start_up(tiny_model, flags, message, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    with pytest.raises(SystemExit, match=message):
        main(["serve", "--profile", str(tiny_model.paths[0]), *flags])
