"""`calibrate`, from the command line, on the real engine."""

import json

import pytest
import torch

from calibration_artifacts import fitting
from calibration_artifacts.profile import Profile
from groundsteer.calibrate import prompts
from groundsteer.cli import main
from tests.models import save_small_vocabulary_model, write_revis
from tests.servers import run_cli
from tests.tiny import SMALL_ENGINE_FLAGS, THUMBNAILS

OBJECTS = ["cat", "cup; spoon; table", "person"]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index in range(9):
        THUMBNAILS[index % 3].rotate(index * 5).save(directory / f"<b>{index}.jpg")
    rows = "".join(f"<b>{index}.jpg,{OBJECTS[index % 3]}\n" for index in range(9))
    (directory / "labels.csv").write_text(f"image,objects\n{rows}")
    (directory / "prompts.jsonl").write_text('{"prompt": "Write a listing.", "max_tokens": 48}\n')
    return directory


def test_without_images_the_mgap_basis_matches_one_fitted_with_transformers(tiny_model, tmp_path):
    run_cli("calibrate", tiny_model.model, "-o", tmp_path / "p.safetensors", *SMALL_ENGINE_FLAGS)
    profile = Profile.load(tmp_path / "p.safetensors")
    assert profile.metadata.methods == ["mgap"] and not profile.metadata.recommendation.get_enabled()
    with torch.inference_mode():
        hidden_states = [
            tiny_model.reference.model.model(**tiny_model.reference.build_inputs(text)).last_hidden_state[
                0, -1
            ]
            for text in prompts.build_text_only_prompts()
        ]
    overlap = (fitting.fit_mgap_basis(torch.stack(hidden_states), 4) * profile.basis[:4]).sum(1).abs()
    assert overlap.tolist() == pytest.approx([1] * 4, abs=1e-3)


def test_unlabelled_images_calibrate_and_a_rerun_uses_the_cache(image_directory, tmp_path):
    model = save_small_vocabulary_model(tmp_path / "model")
    output_flags = "-o", tmp_path / "p.safetensors", *SMALL_ENGINE_FLAGS
    command = (
        "calibrate",
        model,
        "--images",
        image_directory,
        "--prompts",
        image_directory / "prompts.jsonl",
        *output_flags,
    )
    stdout = run_cli(*command)
    assert (
        stdout.index("takes at least 40")
        < stdout.index("training completions")
        < stdout.index("min in total")
        < stdout.index("Recommendation: nothing")
    )
    profile = Profile.load(tmp_path / "p.safetensors")
    evidence = profile.metadata.evidence
    assert profile.metadata.methods == ["mgap", "revis", "guard", "retract"]
    assert evidence["things model-labelled"] > evidence["things settled by labels"] == 0
    assert evidence["photos held out"] == 2 and evidence["decision"][0]["verdict"] != "helps"
    assert "MGAP without δ" in (tmp_path / "p.html").read_text()

    cache_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("p.work/*/states/*")}
    run_cli(*command)
    assert cache_mtimes and cache_mtimes == {
        path: path.stat().st_mtime_ns for path in tmp_path.glob("p.work/*/states/*")
    }
    assert Profile.load(tmp_path / "p.safetensors").digest == profile.digest

    run_cli(*command, "--rescope", tmp_path / "p.safetensors")
    rescoped = Profile.load(tmp_path / "p.safetensors")
    assert rescoped.metadata.evidence["images for the refitted scopes"] == 7
    torch.testing.assert_close(rescoped.get_tensors(), profile.get_tensors())


def test_rescore_reads_field_labels_and_keeps_the_rest_of_the_profile(tiny_model, image_directory, tmp_path):
    lines = (json.dumps({"image": f"<b>{index}.jpg", "fields": {"total": None}}) for index in range(3))
    (labels := image_directory / "fields.jsonl").write_text("\n".join(lines))
    flags = "--rescore", tiny_model.paths[1], "--fields", labels, "-o", tmp_path / "p.safetensors"
    run_cli("calibrate", tiny_model.model, *flags, *SMALL_ENGINE_FLAGS)
    profile = Profile.load(tmp_path / "p.safetensors")
    torch.testing.assert_close(profile.get_tensors(), tiny_model.profiles["ends"].get_tensors())
    assert profile.metadata.evidence["combiners"].startswith("not fitted")


def test_import_fits_the_revis_threshold_on_labelled_images(tiny_model, image_directory, tmp_path):
    flags = (
        "--model",
        tiny_model.model,
        "--labels",
        image_directory / "labels.csv",
        "--layer",
        2,
        *SMALL_ENGINE_FLAGS,
    )
    run_cli("profile", "import", write_revis(tmp_path / "v.pt"), "-o", tmp_path / "v.safetensors", *flags)
    gate = Profile.load(tmp_path / "v.safetensors").metadata.revis
    assert gate.threshold == pytest.approx(gate.get_threshold(0.8), abs=1e-4)


def test_a_model_that_answers_neither_yes_nor_no_cannot_judge_itself(tiny_model, image_directory, tmp_path):
    with pytest.raises(AssertionError, match=r"began only 0 of 10 answers with yes or no.*--judge"):
        run_cli(
            "calibrate",
            tiny_model.model,
            "--images",
            image_directory,
            "-o",
            tmp_path / "p.st",
            *SMALL_ENGINE_FLAGS,
        )


def test_too_few_images_are_rejected_before_the_engine_starts(image_directory, tmp_path):
    with pytest.raises(SystemExit, match="at least 8 images"):
        main(
            [
                "calibrate",
                "none",
                "--images",
                str(image_directory),
                "--limit",
                "3",
                "-o",
                str(tmp_path / "p.st"),
            ]
        )


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        (
            '{"no_such_argument": 1, "model": "m"}',
            "--engine-args .* does not accept: model, no_such_argument",
        ),
        ('{"dtype": "float7"}', "--engine-args: dtype"),
        ('{"pipeline_parallel_size": 2}', "--engine-args .* use tensor_parallel_size"),
    ],
)
def test_invalid_engine_args_exit_with_one_message(tiny_model, tmp_path, engine_args, message):
    with pytest.raises(AssertionError, match=f"groundsteer: .*{message}") as error:
        run_cli("calibrate", tiny_model.model, "-o", tmp_path / "p.st", "--engine-args", engine_args)
    assert "Traceback" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--engine-args", '{"mm_processor_kwargs": {}}'], "both set mm_processor_kwargs"),
        (["--rescore", "old.safetensors"], "keep the profile's preprocessing"),
    ],
)
def test_conflicting_preprocessing_is_rejected_before_the_engine_starts(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["calibrate", "none", "--mm-processor-kwargs", "{}", "-o", str(tmp_path / "p.st"), *flags])
