"""`groundsteer run-batch`, with its own engine."""

import json
import subprocess
import sys

import psutil
import pytest

from groundsteer.cli import main
from tests.servers import build_user_messages, wait_until
from tests.tiny import THUMBNAILS

ENGINE_FLAGS = "--max-model-len", "512", "--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.01"


def start_batch(tiny_model, *flags):
    command = [sys.executable, "-m", "groundsteer", "run-batch", "--model", tiny_model.model]
    command += ["--profile", *tiny_model.paths, *ENGINE_FLAGS, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_each_image_gets_a_scored_reply_or_an_error(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "meant for a server")
    (tmp_path / "images/more").mkdir(parents=True)
    THUMBNAILS[0].save(tmp_path / "images/a #1.JPG")
    (tmp_path / "images/b.png").write_text("not an image")
    THUMBNAILS[1].save(tmp_path / "images/more/c.webp")
    (tmp_path / "schema.json").write_text(
        '{"type": "array", "items": {"enum": ["dog"]}, "minItems": 1, "maxItems": 1}'
    )
    process = start_batch(
        tiny_model,
        *("--images", tmp_path / "images", "--prompt", "List the objects.", "-o", tmp_path / "out.jsonl"),
        *("--schema", tmp_path / "schema.json", "--body", '{"max_tokens": 30, "steering": {"fields": true}}'),
        *("--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'),
    )
    output, _ = process.communicate(timeout=900)
    assert process.returncode == 0 and "has 3 results. 1 failed" in output and "3/3" in output, output[-3000:]
    first, failed, last = results = read_results(tmp_path / "out.jsonl")
    assert [result["custom_id"] for result in results] == ["a #1.JPG", "b.png", "more/c.webp"]
    assert failed["response"]["status_code"] == 400 and failed["error"]["message"]
    for result in first, last:
        (choice,) = result["response"]["body"]["choices"]
        assert (
            json.loads(choice["message"]["content"]) == ["dog"] and "guard" in choice["steering"]["methods"]
        )
        assert [field["pointer"] for field in choice["steering"]["fields"]] == ["/0"]


@pytest.mark.matrix
def test_a_run_resumes_after_it_or_its_engine_is_killed(tiny_model, tmp_path):
    custom_ids, output_path = [str(index) for index in range(600)], tmp_path / "out.jsonl"
    body = {"messages": build_user_messages("Hello"), "max_tokens": 16, "ignore_eos": True}
    request = {"method": "POST", "url": "/v1/chat/completions", "body": body}
    lines = (json.dumps(request | {"custom_id": custom_id}) for custom_id in custom_ids)
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    output_path.touch()
    flags = "-i", tmp_path / "in.jsonl", "-o", output_path, "--max-concurrency", "16"

    def interrupt_batch(stop_process):
        initial_size, process = output_path.stat().st_size, start_batch(tiny_model, *flags)
        wait_until(lambda: output_path.stat().st_size > initial_size + 20_000, 600)
        (engine,) = (child for child in psutil.Process(process.pid).children() if "Engine" in child.name())
        stop_process(process, engine)
        # The pipe closes only once the engine has exited too.
        return process.communicate(timeout=60)[0]

    interrupt_batch(lambda process, engine: process.kill())
    assert "the engine died" in interrupt_batch(lambda process, engine: engine.terminate())
    assert "the engine died" in interrupt_batch(lambda process, engine: engine.kill())
    earlier_content = output_path.read_bytes()
    output, _ = start_batch(tiny_model, *flags).communicate(timeout=900)
    assert "from an earlier run. 600 reached `max_tokens`" in output
    results = read_results(output_path)
    assert [result["custom_id"] for result in results] == custom_ids
    assert {result["response"]["body"]["usage"]["completion_tokens"] for result in results} == {16}
    assert output_path.read_bytes().startswith(earlier_content)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("-i missing.jsonl", "is not a file"),
        ("-i table.csv", "no valid request .line 1: JSON is malformed"),
        ("-i empty.jsonl", "it is empty"),
        ("-i empty.jsonl --prompt Hi", "go with --images"),
        ("--images .", "needs --prompt"),
        ("--images . --prompt Hi", "contains no images"),
        ("--images . --prompt Hi --schema table.csv", "table.csv is not a JSON Schema"),
        ("--images . --prompt Hi --schema schema.json", "schema.json is not a JSON Schema"),
        ('--images . --prompt Hi --body {"stream":true}', "cannot set `stream`"),
        ('--images . --prompt Hi --body {"steering":{"claim":true}}', "steering.claim"),
    ],
)
def test_bad_input_is_refused_before_the_engine_starts(tmp_path, monkeypatch, flags, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text("image,prompt\n")
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "schema.json").write_text('{"type": "text"}')
    with pytest.raises(SystemExit, match=expected_message):
        main(["run-batch", *flags.split(), "-o", "out.jsonl"])
    assert not (tmp_path / "out.jsonl").exists()
