"""`profile train`, `export`, `list` and `show`."""

import json

import pytest
import torch

from calibration_artifacts import importers
from calibration_artifacts.profile import Profile
from groundsteer import DEFAULT_MODEL
from groundsteer.calibrate.control_vector import Reduction, compute_direction
from groundsteer.cli import main
from groundsteer.datasets.contrast_pairs import ContrastPair, read_pairs
from tests import models
from tests.servers import run_cli
from tests.tiny import SMALL_ENGINE_FLAGS, THUMBNAILS


def test_a_trained_vector_matches_the_mean_difference_from_transformers(tiny_model, tmp_path):
    THUMBNAILS[0].save(tmp_path / "cat.png")
    pairs = [
        {"positive": "Be happy.", "negative": "Be sad."},
        {"positive": "Praise it.", "negative": "Mock it.", "image": "cat.png"},
        {"prompt": "How is it?", "positive": "Very good", "negative": "Bad"},
    ]
    (pairs_path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    output = tmp_path / "mood.safetensors"
    run_cli("profile", "train", tiny_model.model, "--pairs", pairs_path, "-o", output, *SMALL_ENGINE_FLAGS)

    def compute_hidden_state(text, *images, assistant_prefix=""):
        inputs = tiny_model.reference.build_inputs(text, *images)
        prefix_ids = tiny_model.reference.processor.tokenizer(
            assistant_prefix, add_special_tokens=False
        ).input_ids
        input_ids = torch.cat([inputs["input_ids"], torch.tensor([prefix_ids], dtype=torch.long)], 1)
        inputs |= {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        with torch.inference_mode():
            return torch.stack(tiny_model.reference.model(**inputs, output_hidden_states=True).hidden_states)[
                2:4, 0, -1
            ]

    positive_mean = (
        compute_hidden_state("How is it?", assistant_prefix=" Very")
        + compute_hidden_state("How is it?", assistant_prefix=" Very good")
    ) / 2
    difference_sum = (
        compute_hidden_state("Be happy.")
        - compute_hidden_state("Be sad.")
        + positive_mean
        - compute_hidden_state("How is it?", assistant_prefix=" Bad")
    )
    difference_sum += compute_hidden_state("Praise it.", THUMBNAILS[0]) - compute_hidden_state(
        "Mock it.", THUMBNAILS[0]
    )
    profile = Profile.load(output)
    steering_vectors = torch.cat([profile.rules["vector", layer].steering_vectors for layer in (1, 2)])
    torch.testing.assert_close(steering_vectors, difference_sum / 3 / 2, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_principal_component_points_from_negative_to_positive(sign):
    torch.manual_seed(0)
    expected = sign * torch.randn(32)
    direction = compute_direction(expected + 0.3 * torch.randn(50, 32), Reduction.PCA)
    torch.testing.assert_close(direction, expected, atol=0.2, rtol=0)


def test_gguf_export_round_trips_with_alpha_folded_into_the_vectors(tmp_path):
    profile = models.create_random_profile("m", {"vector": [1, 3]})
    profile = profile.with_metadata(vector=profile.metadata.vector.model_copy(update={"alpha": -2.0}))
    profile.save(tmp_path / "v.safetensors")
    main(["profile", "export", str(tmp_path / "v.safetensors"), "-o", str(tmp_path / "v.gguf")])
    directions = importers.read_gguf(tmp_path / "v.gguf", profile.metadata.model)
    torch.testing.assert_close(
        directions, {layer: -2 * profile.rules["vector", layer].steering_vectors[0] for layer in (1, 3)}
    )


@pytest.mark.parametrize(("layers", "message"), [({"guard": [1]}, "no gate"), ({"vector": [0]}, "layer 0")])
def test_export_rejects_rules_that_gguf_cannot_represent(tmp_path, layers, message):
    models.create_random_profile("m", layers).save(tmp_path / "p.safetensors")
    with pytest.raises(SystemExit, match=message):
        main(["profile", "export", str(tmp_path / "p.safetensors"), "-o", str(tmp_path / "v.gguf")])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'positive,negative\n"#glad, today",sad\n'),
        ("p.CSV", "\ufeffMy pairs\r\n\r\nNegative;Positive;Image\r\n;;\r\n# moods\r\nsad;#glad, today;\r\n"),
        ("p.json", '[{"Positive": "#glad, today", "negative": "sad", "image": null}]'),
    ],
)
def test_pairs_are_read_from_csv_dialects_and_json(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_pairs(tmp_path / name) == [ContrastPair("#glad, today", "sad", None, None)]


def test_id_and_remarks_columns_are_ignored(tmp_path):
    (tmp_path / "p.csv").write_text("id,positive,negative,remarks\n1,glad,sad,checked\n")
    assert read_pairs(tmp_path / "p.csv") == [ContrastPair("glad", "sad", None, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("positive,negative\nglad, today,sad\n", "line 2: more cells"),
        ("positive,negative\nglad,\n", "line 2: `positive` and `negative`"),
        ("positive,negative,photo\na,b,c.jpg\n", "unknown field 'photo'"),
        ("positive,negative\n", "no pairs"),
    ],
)
def test_invalid_pair_files_are_rejected_with_the_cause(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_pairs(tmp_path / "p.csv")


def test_list_prints_valid_and_invalid_profiles(tmp_path, capsys):
    models.create_random_profile("org/model", {"guard": [1]}).save(tmp_path / "usable.safetensors")
    (tmp_path / "broken.safetensors").write_text("no")
    main(["profile", "list", str(tmp_path)])
    stdout = capsys.readouterr().out
    assert "usable" in stdout and "org/model" in stdout and "broken cannot be used" in stdout


def test_show_takes_a_model_id_and_prints_short_lines(capsys):
    main(["profile", "show", DEFAULT_MODEL])
    lines = capsys.readouterr().out.splitlines()
    assert any("verdict" in line for line in lines) and max(map(len, lines)) <= 200
