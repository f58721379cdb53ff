"""The regression test rejects a harmful profile on the real server."""

import json

import pytest

from groundsteer.cli import main
from tests.models import create_random_profile
from tests.servers import HAS_GPU, wait_until
from tests.tiny import THUMBNAILS


@pytest.fixture
def harmful_profile_name(rollout_server, tiny_model):
    """Its vector dominates the residual stream, so the model repeats one token."""
    profile = create_random_profile(tiny_model.model, {"vector": [2]}, size=2000)
    profile.save(path := rollout_server.profile_dir / "harmful.safetensors")
    rollout_server.wait_for_profile(path.stem, profile)
    yield path.stem
    path.unlink()
    wait_until(lambda: path.stem not in rollout_server.get_profiles())


def test_a_harmful_profile_is_rejected_and_a_harmless_one_is_not(
    rollout_server, harmful_profile_name, tmp_path
):
    for index in range(12):
        THUMBNAILS[index % 3].rotate(30 * index).save(tmp_path / f"{index}.jpg")
    (tmp_path / "labels.csv").write_text(
        "image,objects\n" + "".join(f"{index}.jpg,cat\n" for index in range(12))
    )
    command = ["evaluate", "--url", rollout_server.url, "--labels", str(tmp_path / "labels.csv")]
    command += ["--tasks", "captions", "--max-tokens", "12", "-o", str(tmp_path)]
    for name, profile_name in (("harmful", harmful_profile_name), ("harmless", "ends")):
        command += ["--setting", f"{name}={json.dumps({'profile': profile_name, 'vector': {'alpha': 1}})}"]
    main(command)

    document = json.loads((tmp_path / "results.json").read_text())
    outcomes = {name: verdict["outcome"] for name, verdict in document["verdicts"].items()}
    assert outcomes == {"harmful": "breaks", "harmless": "unclear"}
    assert document["regression_tests"]["harmful"]["regressed_count"] >= 10
    assert document["control"] is None or HAS_GPU
