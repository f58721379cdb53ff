"""`groundsteer evaluate` against the real server."""

import json

import pytest

from groundsteer.cli import main
from groundsteer.evaluate.judge import RemoteJudge
from tests.tiny import THUMBNAILS

OBJECT_LABELS = ["cat", "cup; spoon; table", "person"]
MONITOR_SETTING = '<i>$watch={"guard": {"alpha": 0}}'


def test_evaluate_compares_settings_writes_reports_and_resumes(server, start_endpoint, tmp_path):
    for index, image in enumerate(THUMBNAILS[:3]):
        image.save(tmp_path / f"<b>{index}.jpg")
    rows = [f"<b>{index}.jpg,{objects}" for index, objects in enumerate(OBJECT_LABELS)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,objects", *rows]))
    command = ["evaluate", "--url", server.url, "--api-key", server.key, "-o", str(tmp_path)]
    command += ["--labels", str(tmp_path / "labels.csv"), "--classes", "cats", "--max-tokens", "6"]
    command += [
        "--setting",
        "default",
        "--setting",
        MONITOR_SETTING,
        "--prompts-per-photo",
        "12",
        "--judge",
        start_endpoint(lambda text, body: "Yes.").url,
    ]
    main(command)

    document = json.loads((tmp_path / "results.json").read_text())
    caption_scores = document["results"]["Captions"]
    assert caption_scores["log-loss"]["<i>$watch"]["difference"][0] == 0
    assert "<i>$watch" in caption_scores["AUC of guard's risk"]
    assert document["by_kind"]["default"]["tool call"]["replies"] == 3
    assert any(title.startswith("POPE adversarial (") for title in document["results"])
    page = (tmp_path / "report.html").read_text()
    assert "data:image/svg" in page and "&lt;b&gt;0.jpg" in page and "<i>" not in page

    # A resumed run sends only the request that fingerprints the server.
    request_count = server.get_metric("groundsteer_requests_total")
    main(command)
    assert server.get_metric("groundsteer_requests_total") == request_count + 1
    with pytest.raises(SystemExit, match=r"400.*steering\.revis\.alpha"):
        main([*command, "--setting", 'bad={"revis": {"alpha": 99}}'])


def test_a_named_judge_on_this_server_is_not_steered(server, tmp_path):
    judge = RemoteJudge(server.url, server.key, server.model, tmp_path / "cache.sqlite")
    assert judge.fetch_model_name() == server.model
    assert judge.endpoint.unsteered_fields == {"steering": False}


def test_value_tasks_read_the_servers_scores_and_resume(server, tmp_path):
    for index, image in enumerate(THUMBNAILS[:3]):
        image.save(tmp_path / f"{index}.jpg")
    rows = [f"{index}.jpg,{objects}" for index, objects in enumerate(OBJECT_LABELS)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,objects", *rows]))
    command = ["evaluate", "--url", server.url, "--api-key", server.key, "-o", str(tmp_path)]
    command += ["--labels", str(tmp_path / "labels.csv"), "--limit", "3", "--max-tokens", "6"]
    command += ["--tasks", "tags", "fields", "premises", "claims"]
    main(command)

    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {"Tags, with person", "Fields", "Premises, with person", "Claims, with person"} <= results.keys()
    assert (tmp_path / "report.html").read_text().count("data:image/svg") == 4
    values = list(map(json.loads, (tmp_path / "values.jsonl").read_text().splitlines()))
    # The schema's `maxLength` makes a random model complete some tags.
    tags = [value for value in values if value["task"] == "tags"]
    assert tags and all(value["mean_logprob"] is None or value["mean_logprob"] <= 0 for value in tags)
    assert any(None not in (value["probability"], value["mean_logprob"]) for value in tags)
    # A random model answers a query with neither yes nor no, which leaves a premise unscored.
    assert {value["probability"] for value in values if value["task"] == "premises"} == {None}

    request_count = server.get_metric("groundsteer_requests_total")
    main(command)
    assert server.get_metric("groundsteer_requests_total") == request_count + 1
