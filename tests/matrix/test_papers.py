"""The commands of docs/papers.md and the README's workflow, on tiny models and a local COCO mirror."""

import json
import re
import shlex
from pathlib import Path

import pytest

from calibration_artifacts.profile import Profile
from groundsteer.datasets.coco_download import CocoDownloader
from tests import models
from tests.reference import ReferenceModel
from tests.servers import Server, build_user_messages, run_cli
from tests.tiny import SMALL_ENGINE_FLAGS, THUMBNAILS

pytestmark = pytest.mark.matrix
REPOSITORY = Path(__file__).parents[2]
SMALL_SERVER_FLAGS = "--dtype", "float32", "--kv-cache-memory-bytes", "64M", "--max-model-len", "512"
SMALL_SERVER_FLAGS += "--limit-mm-per-prompt", {"image": 1, "video": 0}


@pytest.fixture(autouse=True)
def enter_work_directory(coco_mirror, monkeypatch, tmp_path):
    # The commands run in other processes, which would expect the checksum of COCO's own archive.
    CocoDownloader(coco_mirror.url).download_annotations()
    monkeypatch.chdir(tmp_path)


def read_commands(page, heading, replacements):
    """Return the arguments of each command in the first shell block under `heading`."""
    block = re.search(rf"## {heading}.*?```sh\n(.*?)```", (REPOSITORY / page).read_text(), re.S)[1]
    commands = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    return [
        [replacements.get(word, word) for word in command[command.index("groundsteer") + 1 :]]
        for command in commands
    ]


def run_evaluation(command, server, output_directory):
    run_cli(*command, "--url", server.url, "--max-tokens", 12)
    return json.loads(Path(output_directory, "results.json").read_text())


@pytest.mark.parametrize(
    ("method", "architecture", "model_name"),
    [
        ("mgap", "llava-1.5", "llava-hf/llava-1.5-7b-hf"),
        ("revis", "qwen2.5-vl", "Qwen/Qwen2.5-VL-7B-Instruct"),
    ],
)
def test_a_papers_commands_give_its_table(method, architecture, model_name, tmp_path):
    model = models.save_tiny(architecture, tmp_path / "model")
    models.write_revis(tmp_path / "qwen2.5vl_none_image.pt")
    # Layer 27 is the real model's last.
    replacements = {model_name: model, "27": models.DEPTH - 1}
    fit, serve, evaluate = read_commands("docs/papers.md", method.upper(), replacements)
    run_cli(*fit, *SMALL_ENGINE_FLAGS)
    with Server(*serve[1:], *SMALL_SERVER_FLAGS) as server:
        document = run_evaluation(evaluate, server, method)
        assert server.get_metric("groundsteer_gate_active_tokens_total", method=method) > 0
    results = document["results"]
    assert document["photos"] == 12 and method in document["verdicts"]
    assert all("difference" in results["Captions"][metric][method] for metric in ("CHAIRs", "recall"))
    pope_tables = {title.split()[1]: table for title, table in results.items() if title.startswith("POPE")}
    for split in ("random", "popular", "adversarial"):
        assert all("difference" in pope_tables[split][metric][method] for metric in ("accuracy", "F1"))


def test_the_readme_goes_from_a_model_to_a_report_at_the_fitted_resolution(tmp_path):
    model = models.save_small_vocabulary_model(tmp_path / "model")
    calibrate, serve, evaluate = read_commands("README.md", "Your own model", {"MODEL": model})
    preprocessing = {"size": {"longest_edge": 128}}
    run_cli(
        *calibrate, "--limit", 12, "--mm-processor-kwargs", json.dumps(preprocessing), *SMALL_ENGINE_FLAGS
    )
    metadata = Profile.load(tmp_path / "mine.safetensors").metadata
    assert metadata.model.preprocessing == preprocessing and metadata.evidence["things settled by labels"] > 0
    with Server(*serve[1:], *SMALL_SERVER_FLAGS) as server:
        usage = server.chat(build_user_messages("Hi", THUMBNAILS[0]))["usage"]
        inputs = ReferenceModel(model, **preprocessing).build_inputs("Hi", THUMBNAILS[0])
        assert inputs["pixel_values"].shape[1] > 1 and usage["prompt_tokens"] == inputs["input_ids"].numel()
        document = run_evaluation(evaluate, server, "evaluation")
    assert len(document["caption_prompts"]) == 5 and "CHAIRs" in document["results"]["Captions"]
