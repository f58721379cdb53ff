"""Which changes in --profile-dir are accepted under a given --default-steering."""

from dataclasses import replace

import pytest

from groundsteer.steering.plan import parse_steering
from groundsteer.steering.profile_selection import build_registry, select_profiles
from groundsteer.steering.registry import ProfileRegistry
from tests.models import create_random_profile

FULL_PROFILE = create_random_profile("m", {"revis": [1], "hindsight": [2], "claim": [2], "absent": [2]})
VECTOR_ONLY = create_random_profile("m", {"vector": [1]})
REVIS = parse_steering({"revis": {}})
EMPTY_REGISTRY = ProfileRegistry({})


def get_digests(profiles):
    return {name: profile.digest for name, profile in profiles.items()}


def test_a_watched_default_precedes_start_up_profiles_and_other_files_follow():
    startup = ProfileRegistry({"mine": FULL_PROFILE, "default": FULL_PROFILE})
    assert list(build_registry(startup, {"z": FULL_PROFILE, "a": FULL_PROFILE}).profiles) == [
        "mine",
        "default",
        "a",
        "z",
    ]
    registry = build_registry(startup, {"a": FULL_PROFILE, "default": VECTOR_ONLY})
    assert list(registry.profiles) == ["default", "mine", "a"] and registry.profiles["default"] is VECTOR_ONLY


@pytest.mark.parametrize(
    ("steering", "replacement", "parameter"),
    [
        ({"revis": {}}, VECTOR_ONLY, "steering.revis"),
        ({"profile": "live", "retract": {}}, VECTOR_ONLY, "steering.retract"),
        ({"hindsight": True}, VECTOR_ONLY, "steering.hindsight"),
        ({"hindsight": True}, VECTOR_ONLY, "steering.hindsight"),
        ({"mgap": {"rank": 12}}, replace(FULL_PROFILE, basis=FULL_PROFILE.basis[:8]), "steering.mgap.rank"),
        (
            {"revis": {"quantile": 0.5}},
            FULL_PROFILE.with_metadata(
                revis=FULL_PROFILE.metadata.revis.model_copy(update={"quantiles": []})
            ),
            "steering.revis.quantile",
        ),
    ],
)
def test_a_replacement_that_cannot_run_a_setting_is_refused(steering, replacement, parameter):
    files = {"live": replacement, "other": VECTOR_ONLY}
    selected, errors = select_profiles(
        parse_steering(steering), EMPTY_REGISTRY, {"live": FULL_PROFILE}, files
    )
    assert get_digests(selected) == get_digests({"live": FULL_PROFILE, "other": VECTOR_ONLY})
    assert list(errors) == ["live"] and parameter in errors["live"]


@pytest.mark.parametrize(
    ("current", "files", "expected", "refused_names"),
    [
        # A new file would become the default.
        ({"b": FULL_PROFILE}, {"a": VECTOR_ONLY, "b": FULL_PROFILE}, {"b": FULL_PROFILE}, {"a"}),
        ({"b": FULL_PROFILE}, {"default": VECTOR_ONLY, "b": FULL_PROFILE}, {"b": FULL_PROFILE}, {"default"}),
        # A removal would make another profile the default.
        (
            {"a": FULL_PROFILE, "b": VECTOR_ONLY},
            {"b": VECTOR_ONLY},
            {"a": FULL_PROFILE, "b": VECTOR_ONLY},
            {"a"},
        ),
        (
            {"a": VECTOR_ONLY, "default": FULL_PROFILE},
            {"a": VECTOR_ONLY},
            {"a": VECTOR_ONLY, "default": FULL_PROFILE},
            {"default"},
        ),
        ({"a": FULL_PROFILE, "b": FULL_PROFILE}, {"b": FULL_PROFILE}, {"b": FULL_PROFILE}, set()),
        # One update does both.
        ({"b": FULL_PROFILE}, {"a": VECTOR_ONLY}, {"b": FULL_PROFILE}, {"a", "b"}),
        # No profile is left, so requests are unsteered.
        ({"a": FULL_PROFILE}, {}, {}, set()),
    ],
)
def test_the_default_never_moves_to_a_profile_that_cannot_run_it(current, files, expected, refused_names):
    selected, errors = select_profiles(REVIS, EMPTY_REGISTRY, current, files)
    assert get_digests(selected) == get_digests(expected) and errors.keys() == refused_names
    selected_again, errors_again = select_profiles(REVIS, EMPTY_REGISTRY, selected, files)
    assert (get_digests(selected_again), errors_again) == (get_digests(selected), errors)


def test_a_removal_is_refused_if_the_start_up_profile_cannot_run_the_default():
    selected, errors = select_profiles(
        REVIS, ProfileRegistry({"mine": VECTOR_ONLY}), {"mine": FULL_PROFILE}, {}
    )
    assert selected["mine"] is FULL_PROFILE and "still served" in errors["mine"]


@pytest.mark.parametrize("steering", [True, False, {"profile": "other"}])
def test_any_replacement_is_accepted_if_the_default_requires_no_method_of_it(steering):
    selected, errors = select_profiles(
        parse_steering(steering), EMPTY_REGISTRY, {"a": FULL_PROFILE}, {"a": VECTOR_ONLY}
    )
    assert selected["a"] is VECTOR_ONLY and not errors
