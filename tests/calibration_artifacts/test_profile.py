"""The profile format, the vector importers, and the `groundsteer profile` commands."""

import json
import os
import random
import subprocess
import sys
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from calibration_artifacts.profile import (
    SHIPPED_PROFILE_DIRECTORY,
    ModelInfo,
    Profile,
    ProfileError,
    Rules,
    _compute_checksum,
)
from calibration_artifacts.settings import Methods, Steering
from groundsteer.cli import main
from groundsteer.steering import profile_loader
from groundsteer.steering.registry import ProfileRegistry
from tests import models
from tests.models import write_revis
from tests.reference import assert_matches
from tests.tiny import THUMBNAILS


@pytest.fixture
def profile_path(tmp_path):
    models.create_random_profile("owner/model", {"revis": [1], "guard": [0, 3]}).save(
        path := tmp_path / "mine.safetensors"
    )
    return path


def test_save_and_load_round_trip(profile_path):
    original, loaded = (
        models.create_random_profile("owner/model", {"revis": [1], "guard": [0, 3]}),
        Profile.load(profile_path),
    )
    assert loaded.metadata == original.metadata
    torch.testing.assert_close(loaded.get_tensors(), original.get_tensors(), atol=0, rtol=0)
    assert list(profile_path.parent.iterdir()) == [profile_path]


def test_bit_flip_or_truncation_raises_an_error_naming_the_file(profile_path):
    data, rng = profile_path.read_bytes(), random.Random(0)
    for _ in range(200):
        index = rng.randrange(len(data))
        profile_path.write_bytes(
            rng.choice(
                [
                    data[:index],
                    data[:index] + bytes([data[index] ^ 1 << rng.randrange(8)]) + data[index + 1 :],
                ]
            )
        )
        with pytest.raises(ProfileError, match=r"mine\.safetensors"):
            Profile.load(profile_path)


def test_failed_save_preserves_the_existing_file(profile_path, monkeypatch):
    original_bytes = profile_path.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        models.create_random_profile("other", {}).save(profile_path)
    assert profile_path.read_bytes() == original_bytes and list(profile_path.parent.iterdir()) == [
        profile_path
    ]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_earlier_format_loads_with_all_data_and_its_stored_digest(version, tmp_path):
    profile = Profile.load(path := Path(f"tests/profiles/format-{version}.safetensors"))
    with safetensors.safe_open(path, "pt") as file:
        stored, checksum = json.loads(file.metadata()["groundsteer"]), file.metadata()["sha256"]
    torch.testing.assert_close(profile.get_tensors(), safetensors.torch.load_file(path), atol=0, rtol=0)
    loaded = profile.metadata.model_dump(mode="json")
    if version < 3:
        for method in ("revis", "guard"):
            threshold = stored[method].pop("answer_threshold")
            assert loaded["evidence"].pop(f"{method}'s threshold on answers", None) == threshold
        assert loaded.pop("retract") is loaded["recommendation"].pop("retract") is None
    assert loaded == stored and profile.digest == checksum
    profile.save(tmp_path / "resaved.safetensors")
    assert Profile.load(tmp_path / "resaved.safetensors").metadata == profile.metadata


def test_format_2_recommendation_enables_only_reranking_by_default():
    profile = Profile.load(Path("tests/profiles/format-2.safetensors"))
    assert list(profile.metadata.recommendation.get_enabled()) == ["revis", "guard"]
    plan = ProfileRegistry({"old": profile}).build_plan(Steering(), has_image=True)
    assert (plan.methods, plan.cache_key) == (("guard",), None)


def test_unsupported_recommendation_is_rejected(profile_path):
    with pytest.raises(ProfileError, match=r"recommendation cannot run: mgap\.rank: must be at most 20"):
        Profile.load(profile_path).with_metadata(
            recommendation=Methods.model_validate({"mgap": {"rank": 999}})
        )


def test_newer_format_version_requires_an_upgrade(profile_path):
    profile = Profile.load(profile_path)
    metadata_json = profile.metadata.model_dump_json().replace('"format_version":4', '"format_version":5')
    safetensors.torch.save_file(
        profile.get_tensors(),
        profile_path,
        {"groundsteer": metadata_json, "sha256": _compute_checksum(metadata_json, profile.get_tensors())},
    )
    with pytest.raises(ProfileError, match="version 5; upgrade"):
        Profile.load(profile_path)


@pytest.mark.parametrize(
    ("layer", "vector"),
    [(4, torch.ones(64)), (1, torch.ones(65)), (1, torch.zeros(64)), (1, torch.full((64,), 1e30))],
)
def test_rules_with_an_invalid_layer_shape_or_value_are_rejected(layer, vector):
    valid_profile = models.create_random_profile("m", {"revis": [1]})
    with pytest.raises(ProfileError, match="revis"):
        Profile(
            valid_profile.metadata, valid_profile.basis, {("revis", layer): Rules.from_revis_vector(vector)}
        )


@pytest.mark.parametrize(
    ("name", "is_compatible"),
    [
        ("Owner/Model", True),
        ("/weights/model/", True),
        ("/hub/models--owner--model/snapshots/abc", True),
        ("other/model", False),
        ("owner/model-base", False),
    ],
)
def test_profile_is_compatible_only_with_its_calibrated_model(profile_path, name, is_compatible):
    with nullcontext() if is_compatible else pytest.raises(ProfileError, match="--same-model-as owner/model"):
        profile_loader.check_compatibility(
            profile_path, Profile.load(profile_path), ModelInfo(name=name, hidden_size=64, num_layers=4)
        )


def test_profile_is_downloaded_from_a_hub_repository(profile_path, tmp_path):
    class MockHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(
                200 if self.path == "/someone/steering/resolve/main/profile.safetensors" else 404
            )
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", '"one"')
            self.send_header("Content-Length", str(profile_path.stat().st_size))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(profile_path.read_bytes())

    code = (
        "from groundsteer.steering.profile_loader import load_profiles\n"
        "loaded = load_profiles(['someone/steering', 'x=someone/steering/profile.safetensors'])\n"
        "print(*loaded, loaded['x'][1].digest)\n"
        "load_profiles(['someone/else'])"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as hub_server:
        threading.Thread(target=hub_server.serve_forever, daemon=True).start()
        env = {"HF_HOME": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}"}
        result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        hub_server.shutdown()
    assert result.stdout == f"steering x {Profile.load(profile_path).digest}\n"
    assert "the Hub gave no profile.safetensors in someone/else" in result.stderr


def test_default_profile_recommends_only_what_its_evidence_supports():
    metadata = Profile.load(SHIPPED_PROFILE_DIRECTORY / "SmolVLM-256M-Instruct.safetensors").metadata
    decision = metadata.evidence["decision"][-1]
    assert decision["verdict"] == "helps" and int(decision["broken"]) <= int(decision["mended"])
    assert bool(metadata.recommendation.retract) == ("retract" in decision["setting"])


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM-500M-Instruct"])
def test_shipped_profiles_recommend_only_constrained_methods(name, capsys):
    metadata = Profile.load(SHIPPED_PROFILE_DIRECTORY / f"{name}.safetensors").metadata
    assert metadata.recommendation.get_enabled().keys() <= {"guard", "retract"}
    main(["profile", "show", name])
    assert "Recommendation: {" in capsys.readouterr().out


def test_help_imports_no_torch():
    for command in ([], ["serve"], ["calibrate"], ["evaluate"], ["profile", "import"]):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "groundsteer", *command, "--help"],
            capture_output=True,
            text=True,
        )
        assert "usage: groundsteer" in result.stdout and "torch" not in result.stderr


def import_profile(tiny_model, source, *flags):
    """Run `groundsteer profile import` on the file `source`, and load the result."""
    main(
        [
            "profile",
            "import",
            str(source),
            "--model",
            str(tiny_model.model),
            "-o",
            str(source.with_suffix(".safetensors")),
            *flags,
        ]
    )
    return Profile.load(source.with_suffix(".safetensors"))


def write_gguf(path, directions):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    for layer, direction in directions.items():
        writer.add_tensor(f"direction.{layer}", direction)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_revis_key_l_plus_1_becomes_layer_l(tiny_model, tmp_path):
    profile = import_profile(
        tiny_model, write_revis(tmp_path / "v.pt"), "--layer", "2", "--threshold", "-0.1"
    )
    assert (profile.rules["revis", 2].steering_vectors == 3).all() and (
        profile.rules["revis", 2].condition_weights == -1 / 8
    ).all()
    assert (profile.metadata.revis.threshold, profile.metadata.revis.alpha) == (-0.1, 1.6)


def test_gguf_direction_n_becomes_layer_n(tiny_model, tmp_path):
    source = write_gguf(tmp_path / "v.gguf", {1: np.full(64, 1, np.float32), 3: np.full(64, 3, np.float16)})
    assert {
        key: float(rules.steering_vectors.mean())
        for key, rules in import_profile(tiny_model, source).rules.items()
    } == {
        ("vector", 1): 1,
        ("vector", 3): 3,
    }
    assert import_profile(tiny_model, source, "--layers", "2", "3").get_layers("vector") == [3]


def test_imported_vectors_match_the_transformers_reference_when_served(tiny_model, tmp_path):
    vectors = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)) / 3
    torch.save({key: {"visual": vector} for key, vector in enumerate(vectors)}, tmp_path / "revis.pt")
    import_profile(tiny_model, tmp_path / "revis.pt", "--layer", "1", "--threshold", "0")
    import_profile(
        tiny_model, write_gguf(tmp_path / "vector.gguf", {layer: vectors[layer].numpy() for layer in (1, 2)})
    )
    # The expected rules follow the file formats' layer numbering, independently of the importers.
    expected = {
        "revis": ({("revis", 1): Rules.from_revis_vector(vectors[2])}, {"alpha": 1.6, "threshold": 0}),
        "vector": (
            {("vector", layer): Rules.from_control_vector(vectors[layer]) for layer in (1, 2)},
            {"alpha": 1.0},
        ),
    }
    with tiny_model.create_server(
        "--profile", *(tmp_path / f"{method}.safetensors" for method in expected)
    ) as server:
        for method, (rules, settings) in expected.items():
            steps = tiny_model.reference.generate(
                tiny_model.reference.build_inputs("Hi", THUMBNAILS[0]),
                SimpleNamespace(rules=rules),
                {method: settings},
            )
            assert_matches(
                tiny_model.request_choice(server, "Hi", THUMBNAILS[:1], method, {method: {}}, 8), steps
            )
            assert any(step[method]["active"] for step in steps)


def test_import_never_executes_pickled_code(tiny_model, tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({1: FileCreatingPayload()}, tmp_path / "v.pt")
    with pytest.raises(SystemExit, match="no code in it was run"):
        import_profile(tiny_model, tmp_path / "v.pt", "--layer", "0", "--threshold", "0")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write_file", "flags", "message"),
    [
        (write_revis, ["--layer", "1"], "holds no threshold"),
        (write_revis, ["--layer", "4", "--threshold", "0"], "from 0 to 3"),
        (write_revis, ["--layer", "1", "--threshold", "nan"], "--threshold"),
        (lambda path: write_revis(path, keys=9), [], "has 8 layers"),
        (lambda path: write_revis(path, hidden_size=9), [], "needs 64"),
        (lambda path: write_gguf(path, {4: np.ones(64, np.float32)}), [], "direction.4 is not one"),
        (lambda path: write_gguf(path, {}), [], "not a control vector"),
        (lambda path: path.write_bytes(b"GGUF\x03\0\0\0\x09"), [], "corrupt"),
        (lambda path: path.write_bytes(b""), [], "neither GGUF"),
    ],
)
def test_importing_an_invalid_file_reports_the_cause(tiny_model, tmp_path, write_file, flags, message):
    write_file(tmp_path / "v")
    with pytest.raises(SystemExit, match=message):
        import_profile(tiny_model, tmp_path / "v", *flags)
