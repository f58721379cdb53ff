"""Loading, replacing and removing profiles in --profile-dir while the server runs."""

import asyncio
import itertools
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from groundsteer.steering.capacity import BufferCapacity
from groundsteer.steering.plan import parse_steering
from groundsteer.steering.profile_directory import ProfileDirectory
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.steering.request_args import PLUGIN_KEY
from groundsteer.steering.rollout import Arm, Rollout
from groundsteer.steering.slot_manager import ProfileSlotManager
from groundsteer.vllm_adapter.frontend.profile_manager import ProfileManager
from groundsteer.vllm_adapter.worker.profile_rpc import ProfileRpcMixin
from tests import models
from tests.reference import assert_matches
from tests.servers import HAS_GPU, build_user_messages, wait_until
from tests.tiny import ALL_METHODS, DEFAULT_STEERING, TEXTS, THUMBNAILS

LAYER_CONFIGS = [
    {"revis": [1], "guard": [2]},
    {"revis": [0, 2], "guard": [1, 3]},
    {"revis": [2], "guard": [0]},
]


def create_profile_version(tiny_model, seed):
    return models.create_random_profile(
        tiny_model.model, LAYER_CONFIGS[seed % len(LAYER_CONFIGS)], seed=100 + seed
    )


def generate_reference(tiny_model, profile, text, settings, num_tokens):
    return tiny_model.reference.generate(
        tiny_model.reference.build_inputs(text), profile, settings, num_tokens
    )


def get_refused_files(server):
    return {file["id"]: file["reason"] for file in server.http.get("/v1/steering/profiles").json()["refused"]}


@pytest.fixture
def profile_directory(rollout_server):
    yield rollout_server.profile_dir
    for path in list(rollout_server.profile_dir.iterdir()):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    wait_until(
        lambda: (
            list(rollout_server.get_profiles()) == ["middle", "ends"]
            and not get_refused_files(rollout_server)
        )
    )


def test_mixed_requests_match_transformers_through_a_hundred_swaps(
    tiny_model, rollout_server, profile_directory
):
    names, stop_event, rng = [f"live{index}" for index in range(5)], threading.Event(), random.Random(0)
    versions, seeds = {name: [] for name in names}, itertools.count()

    def replace_all_profiles():
        for name in names:
            versions[name].append(profile := create_profile_version(tiny_model, next(seeds)))
            profile.save(profile_directory / f"{name}.safetensors")
        for name in names:
            rollout_server.wait_for_profile(name, versions[name][-1])

    def send_requests_until_stopped(seed):
        client_rng, results = random.Random(seed), []
        while not stop_event.is_set():
            # Few distinct requests, so that stale KV blocks of a previous version would be hit.
            name, text = client_rng.choice([*names, "middle"]), client_rng.choice(TEXTS[1:3])
            settings = client_rng.choice([ALL_METHODS, ALL_METHODS, {}])
            earliest_version = len(versions.get(name, "")) - 2
            choice = tiny_model.request_choice(
                rollout_server, text, [], name, settings, client_rng.randint(2, 24)
            )
            candidates = (
                versions[name][max(0, earliest_version) :] if name in names else [tiny_model.profiles[name]]
            )
            results.append((choice, text, settings, candidates))
        return results

    replace_all_profiles()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(send_requests_until_stopped, seed) for seed in range(4)]
        try:
            for _ in range(20):
                replace_all_profiles()
        finally:
            stop_event.set()
    results = [result for client in clients for result in client.result()]
    for choice, text, settings, candidates in rng.sample(results, min(80, len(results))):
        references = (
            generate_reference(tiny_model, profile, text, settings, len(choice["token_ids"]))
            for profile in candidates
        )
        risk = choice["steering"]["trace"][0]["revis"]["risk"] if settings else None
        steps = next(
            reference
            for reference in references
            if not settings or abs(reference[0]["revis"]["risk"] - risk) < 1e-4
        )
        assert_matches(choice, steps)


@pytest.mark.skipif(HAS_GPU, reason="the request ends before the next directory poll")
def test_a_running_request_keeps_its_version_after_the_file_is_deleted(
    tiny_model, rollout_server, profile_directory
):
    first, path = create_profile_version(tiny_model, 0), profile_directory / "live.safetensors"
    first.save(path)
    rollout_server.wait_for_profile("live", first)
    fields = {"steering": ALL_METHODS | {"profile": "live"}, "ignore_eos": True, "return_token_ids": True}
    # top_k=1 makes the samples identical, and 48 of them keep the request running through the swaps.
    fields |= {"n": 48, "temperature": 1.0, "top_k": 1, "max_tokens": 150}
    chunks = rollout_server.stream(build_user_messages(TEXTS[0]), **fields)
    next(chunks)
    for seed in (1, 2, 3):
        (next_version := create_profile_version(tiny_model, seed)).save(path)
        rollout_server.wait_for_profile("live", next_version)
    assert rollout_server.get_metric("vllm:num_requests_running")
    path.unlink()
    last_sample_chunks = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 47]
    tokens = [token for choice in last_sample_chunks for token in choice.get("token_ids") or ()]
    assert tokens == [
        step["id"] for step in generate_reference(tiny_model, first, TEXTS[0], ALL_METHODS, 150)
    ]
    wait_until(
        lambda: (
            rollout_server.post(build_user_messages("Hi"), steering={"profile": "live"}).status_code == 400
        )
    )


def test_an_invalid_file_is_reported_and_leaves_loaded_profiles_unchanged(
    tiny_model, rollout_server, profile_directory
):
    (valid_profile := create_profile_version(tiny_model, 0)).save(
        path := profile_directory / "live.safetensors"
    )
    rollout_server.wait_for_profile("live", valid_profile)
    data = create_profile_version(tiny_model, 1).to_bytes()
    path.write_bytes(data[: len(data) // 2])
    (profile_directory / "flipped.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    models.create_random_profile("other/model", {"revis": [1]}, hidden_size=32).save(
        profile_directory / "other.safetensors"
    )
    models.create_random_profile(tiny_model.model, {"revis": [4]}, num_layers=5).save(
        profile_directory / "deeper.safetensors"
    )
    wait_until(lambda: get_refused_files(rollout_server).keys() == {"live", "flipped", "other", "deeper"})
    assert (
        "checksum" in get_refused_files(rollout_server)["flipped"]
        and "other/model" in get_refused_files(rollout_server)["other"]
    )
    assert (
        rollout_server.get_metric("groundsteer_profile_file_refused") == 4
        and "'flipped' is not used" in rollout_server.log
    )
    assert rollout_server.get_profiles().keys() == {"middle", "ends", "live"}
    choice = tiny_model.request_choice(rollout_server, TEXTS[0], [], "live", ALL_METHODS, 6)
    assert_matches(choice, generate_reference(tiny_model, valid_profile, TEXTS[0], ALL_METHODS, 6))
    path.write_bytes(data)
    rollout_server.wait_for_profile("live", create_profile_version(tiny_model, 1))
    assert rollout_server.get_metric("groundsteer_profile_file_refused", profile="live") == 0


def test_a_kubernetes_volume_swap_replaces_a_start_up_profile(tiny_model, rollout_server, profile_directory):
    for seed in (0, 1):
        (profile_directory / f"..{seed}").mkdir()
        (profile := create_profile_version(tiny_model, seed)).save(
            profile_directory / f"..{seed}" / "middle.safetensors"
        )
        (profile_directory / "..data_tmp").symlink_to(f"..{seed}")
        (profile_directory / "..data_tmp").rename(profile_directory / "..data")
        if not seed:
            (profile_directory / "middle.safetensors").symlink_to("..data/middle.safetensors")
        rollout_server.wait_for_profile("middle", profile)
        choice = rollout_server.get_choice(
            build_user_messages(TEXTS[0]), steering=ALL_METHODS | {"trace": True}
        )
        assert_matches(choice, generate_reference(tiny_model, profile, TEXTS[0], ALL_METHODS, 8))
    (profile_directory / "middle.safetensors").unlink()
    rollout_server.wait_for_profile("middle", tiny_model.profiles["middle"])


def test_with_every_slot_full_a_new_file_waits_and_a_replacement_loads(
    tiny_model, rollout_server, profile_directory
):
    for seed in range(11):
        create_profile_version(tiny_model, seed).save(profile_directory / f"p{seed:02}.safetensors")
    wait_until(
        lambda: len(rollout_server.get_profiles()) == 12 and len(get_refused_files(rollout_server)) == 1
    )
    ((pending_name, reason),) = get_refused_files(rollout_server).items()
    assert "--profile-slots" in reason
    replaced_name = list(rollout_server.get_profiles())[2]
    for seed in (20, 21):
        create_profile_version(tiny_model, seed).save(profile_directory / f"{replaced_name}.safetensors")
        rollout_server.wait_for_profile(replaced_name, create_profile_version(tiny_model, seed))
    choice = tiny_model.request_choice(rollout_server, TEXTS[0], [], replaced_name, ALL_METHODS, 6)
    assert_matches(
        choice,
        generate_reference(tiny_model, create_profile_version(tiny_model, 21), TEXTS[0], ALL_METHODS, 6),
    )
    assert list(get_refused_files(rollout_server)) == [pending_name]
    (profile_directory / f"{list(rollout_server.get_profiles())[-1]}.safetensors").unlink()
    rollout_server.wait_for_profile(pending_name, create_profile_version(tiny_model, int(pending_name[1:])))


def get_default_profile_name(server):
    """Return the profile that steers a request with no `steering`, for a user in the steered arm."""
    user_id = next(name for name in "abcdef" if Rollout(None, 0.5).assign_arm({"user": name}) is Arm.STEERED)
    report = server.get_choice(build_user_messages("Hi", THUMBNAILS[0]), user=user_id)["steering"]
    assert report["methods"].keys() == DEFAULT_STEERING.keys()
    return report["profile"]


@pytest.mark.parametrize("name", ["middle", "default"])
def test_a_file_that_cannot_run_the_default_steering_is_refused(
    tiny_model, rollout_server, profile_directory, name
):
    models.create_random_profile(tiny_model.model, {"vector": [1]}).save(
        profile_directory / f"{name}.safetensors"
    )
    wait_until(lambda: name in get_refused_files(rollout_server))
    assert "--default-steering cannot run on it (steering.revis" in get_refused_files(rollout_server)[name]
    assert rollout_server.get_metric("groundsteer_profile_file_refused", profile=name) == 1
    assert get_default_profile_name(rollout_server) == "middle"


def test_a_file_named_default_is_the_default_until_it_is_removed(
    tiny_model, rollout_server, profile_directory
):
    (profile := create_profile_version(tiny_model, 0)).save(path := profile_directory / "default.safetensors")
    rollout_server.wait_for_profile("default", profile)
    assert get_default_profile_name(rollout_server) == next(iter(rollout_server.get_profiles())) == "default"
    path.unlink()
    wait_until(lambda: "default" not in rollout_server.get_profiles())
    assert get_default_profile_name(rollout_server) == "middle"


def test_an_empty_recommendation_logs_a_warning(tiny_model, rollout_server, profile_directory):
    (profile := create_profile_version(tiny_model, 0)).save(profile_directory / "imported.safetensors")
    rollout_server.wait_for_profile("imported", profile)
    assert rollout_server.log.count("'imported' recommends no method") == 1
    assert rollout_server.log.count("'ends' recommends no method") == 1
    models.create_random_profile(tiny_model.model, {"guard": [1]}, recommendation={"guard": {}}).save(
        profile_directory / "fitted.safetensors"
    )
    wait_until(lambda: "fitted" in rollout_server.get_profiles())
    assert "'fitted' recommends no method" not in rollout_server.log


class InProcessProfileManager(ProfileManager):
    """Calls a worker's slot methods directly, and records the digests whose tensors it sends."""

    def __init__(self, profile_directory, slot_manager, sent_digests, default_steering=None):
        config = SimpleNamespace(
            additional_config={PLUGIN_KEY: {"capacity": slot_manager.capacity.model_dump()}}
        )
        watcher = ProfileDirectory(profile_directory, check=lambda path, profile: None)
        super().__init__(SimpleNamespace(vllm_config=config), ProfileRegistry({}), watcher, default_steering)
        self.worker, self.sent_digests = ProfileRpcMixin(), sent_digests
        self.worker.model_runner = SimpleNamespace(slot_manager=slot_manager)

    async def _call_workers(self, method, *args):
        if method == "load_profile":
            self.sent_digests.append(args[0])
        return list(filter(None, [getattr(self.worker, method)(self._owner, *args)]))

    async def poll_directory(self):
        await self._refresh(self.directory)


@pytest.fixture
def slot_manager():
    """Has capacity for one profile, at layer 1."""
    return ProfileSlotManager(
        BufferCapacity.from_profiles([]).with_reserve(1, [1]), write=lambda slot, profile: None
    )


def test_removing_the_profile_that_the_default_names_is_reported(tmp_path, slot_manager):
    profile_manager = InProcessProfileManager(tmp_path, slot_manager, [], parse_steering({"profile": "live"}))
    models.create_random_profile("m", {"revis": [1]}).save(path := tmp_path / "live.safetensors")
    asyncio.run(profile_manager.poll_directory())
    assert list(profile_manager.registry.profiles) == ["live"] and not profile_manager.file_errors
    path.unlink()
    asyncio.run(profile_manager.poll_directory())
    assert (
        not profile_manager.registry.profiles
        and "requests are unsteered" in profile_manager.file_errors["live"]
    )


def test_two_api_processes_send_a_file_to_the_workers_only_once_it_fits(tmp_path, slot_manager):
    profiles = [models.create_random_profile("m", {"revis": [1]}, seed=seed) for seed in range(4)]
    sent_digests = []
    first, second = (InProcessProfileManager(tmp_path, slot_manager, sent_digests) for _ in range(2))

    async def poll_directory():
        for profile_manager in [first, second] * 3:
            await profile_manager.poll_directory()

    async def replace_twice():
        profiles[0].save(tmp_path / "a.safetensors")
        profiles[3].save(tmp_path / "over_count.safetensors")
        models.create_random_profile("m", {"revis": [2]}).save(tmp_path / "other_layer.safetensors")
        await poll_directory()
        async with second.pin_profile(profiles[0]):
            for profile in profiles[1:3]:
                profile.save(tmp_path / "a.safetensors")
                await poll_directory()
            assert first.registry.profiles["a"].digest == profiles[1].digest
            assert "requests on replaced versions" in first.file_errors["a"]
        await poll_directory()

    asyncio.run(replace_twice())
    assert sent_digests == [profile.digest for profile in profiles[:3] for _ in (first, second)]
    assert first.file_errors.keys() == second.file_errors.keys() == {"over_count", "other_layer"}
