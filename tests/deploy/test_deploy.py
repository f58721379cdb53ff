"""The chart, Compose, the alert rules and the dashboard, checked with helm, docker compose and Prometheus."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.prometheus_operator import v1 as operator
from PIL import Image

from calibration_artifacts.profile import Profile, Rules
from tests.servers import (
    SERVE_COMMAND,
    Server,
    build_user_messages,
    map_concurrently,
    reserve_port,
    wait_until,
)
from tests.tiny import ALL_METHODS, THUMBNAILS

pytestmark = pytest.mark.deploy
CHART_DIRECTORY = Path("deploy/helm/groundsteer")
PRODUCTION_FLAGS = "-f", "deploy/examples/values-production.yaml"
API_KEY_FLAGS = "--set", "apiKey.existingSecret=mine"
IMAGE_VOLUME_FLAGS = "--set", "calibration.photos.persistentVolumeClaim.claimName=photos"


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def render_chart(*flags):
    return {
        document["kind"]: document
        for document in yaml.safe_load_all(run_command("helm", "template", "demo", CHART_DIRECTORY, *flags))
        if document
    }


def validate_manifests(documents):
    for document in documents:
        if document["apiVersion"] == "monitoring.coreos.com/v1":
            getattr(operator, document["kind"]).model_validate(document, extra="forbid")
        else:
            kubernetes_validate.validate(document, "1.32", strict=True)


@pytest.mark.parametrize(
    "flags", [API_KEY_FLAGS, PRODUCTION_FLAGS, ("--set", "apiKey.disabled=true,gpu.count=0")]
)
def test_the_chart_lints_and_matches_the_kubernetes_schemas(flags):
    run_command("helm", "lint", "--strict", CHART_DIRECTORY, *flags)
    documents = render_chart(*flags)
    validate_manifests(documents.values())
    limits = documents["Deployment"]["spec"]["template"]["spec"]["containers"][0]["resources"].get(
        "limits", {}
    )
    assert limits.get("nvidia.com/gpu") == (None if "gpu.count=0" in flags[1] else 1)


def test_the_multi_node_example_matches_the_kubernetes_schemas():
    documents = list(yaml.safe_load_all(Path("deploy/examples/multi-node.yaml").read_text()))
    validate_manifests(documents)
    assert len(documents) == 4


def test_every_optional_resource_renders_and_the_rules_select_this_release(tmp_path):
    documents = render_chart(*PRODUCTION_FLAGS)
    assert len(documents) == 9 and "replicas" not in documents["Deployment"]["spec"]
    assert (
        documents["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items()
        <= documents["Service"]["metadata"]["labels"].items()
    )
    (rules := tmp_path / "rules.yaml").write_text(json.dumps(documents["PrometheusRule"]["spec"]))
    run_command("promtool", "check", "rules", rules)
    assert set(re.findall(r'job=\\"([\w-]+)', rules.read_text())) == {
        documents["Service"]["metadata"]["name"]
    }
    assert json.loads(documents["ConfigMap"]["data"]["groundsteer.json"])["panels"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "apiKey.existingSecret"),
        ((*API_KEY_FLAGS, "--set", "replica=2"), "replica"),
        ((*API_KEY_FLAGS, "--set", "profiles.files={a}"), "profiles.volume"),
        ((*PRODUCTION_FLAGS, *IMAGE_VOLUME_FLAGS), "does not read /photos"),
    ],
)
def test_invalid_values_are_rejected(flags, message):
    with pytest.raises(AssertionError, match=message):
        render_chart(*flags)


@pytest.mark.parametrize("has_image_volume", [False, True])
def test_the_calibration_job_uses_the_dataset_and_mounts_images_only_if_given(has_image_volume):
    flags = *IMAGE_VOLUME_FLAGS, "--set", "calibration.args={--dataset,coco,--images,/photos}"
    job = render_chart(*PRODUCTION_FLAGS, *(flags if has_image_volume else ()))["Job"]
    validate_manifests([job])
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["args"][1:5] == ["--output", "/output/qwen.safetensors", "--dataset", "coco"]
    volume_names = {volume["name"] for volume in pod["volumes"]}
    assert volume_names == {mount["name"] for mount in container["volumeMounts"]}
    assert ("photos" in volume_names) == has_image_volume


def test_an_upgrade_needs_no_spare_gpu():
    assert render_chart(*API_KEY_FLAGS)["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert "strategy" not in render_chart(*API_KEY_FLAGS, "--set", "gpu.count=0")["Deployment"]["spec"]


def test_steering_values_become_server_flags():
    deployment = render_chart(*API_KEY_FLAGS, "--set", "steering.default=false,steering.share=0")[
        "Deployment"
    ]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert {"--default-steering=false", "--steer-share=0"} <= set(container["args"])


def test_no_allowed_peers_means_no_ingress():
    assert (
        "ingress"
        not in render_chart(*API_KEY_FLAGS, "--set-json", "networkPolicy.from=[]")["NetworkPolicy"]["spec"]
    )


def test_the_charts_command_line_starts_a_working_server(tiny_model):
    values = {
        "model": str(tiny_model.model),
        "profiles": {
            "volume": {"emptyDir": {}},
            "files": [tiny_model.paths[0].name],
            "watch": True,
            "reserveLayers": [0, 3],
        },
        "steering": {"default": {"mgap": {}}, "share": 1},
        "extraArgs": ["--max-model-len", "512"],
    }
    (values_path := tiny_model.directory / "values.json").write_text(json.dumps(values))
    (container,) = render_chart(*API_KEY_FLAGS, "-f", values_path)["Deployment"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert container["command"] == SERVE_COMMAND[-2:]
    args = [
        arg.replace("/profiles", str(tiny_model.directory)).replace("0.0.0.0", "127.0.0.1")
        for arg in container["args"]
    ]
    server = Server(*args, env={"VLLM_API_KEY": "from-secret"})
    server.http.headers["Authorization"] = "Bearer from-secret"
    with server:
        report = server.get_choice(build_user_messages("Hi", THUMBNAILS[0]))["steering"]
        assert (report["profile"], list(report["methods"])) == ("middle", ["mgap"])
        assert list(server.get_profiles()) == ["middle", "ends"]
        assert httpx.get(
            server.url + container["startupProbe"]["httpGet"]["path"], trust_env=False
        ).is_success
        assert httpx.post(f"{server.url}/tokenize", trust_env=False).status_code == 401


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_mounts_files_that_exist_and_publishes_on_loopback(files, tmp_path):
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    services = json.loads(
        run_command(
            *compose,
            *(f"-f=deploy/{name}" for name in files),
            "config",
            "--format",
            "json",
            env=os.environ | {"GROUNDSTEER_PROFILES": str(tmp_path)},
        )
    )["services"]
    assert all(
        Path(mount["source"]).exists()
        for service in services.values()
        for mount in service["volumes"]
        if mount["type"] == "bind"
    )
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert ("nvidia" in json.dumps(services)) == (len(files) == 2)
    assert services["groundsteer"]["command"] == ["--profile-dir=/profiles"]


def test_the_alert_rules_pass_and_each_has_an_action():
    run_command("promtool", "test", "rules", "deploy/prometheus/alerts.test.yaml")
    rules = yaml.safe_load((CHART_DIRECTORY / "files/alerts.yaml").read_text())["groups"][0]["rules"]
    assert all(rule["annotations"]["action"] for rule in rules if "alert" in rule)


@contextmanager
def run_prometheus(server, directory):
    """Run Prometheus against `server` at 1 s intervals. Yield a function from a query to its series."""
    config = Path("deploy/prometheus/prometheus.yaml").read_text()
    config = config.replace("15s", "1s\n  evaluation_interval: 1s")
    (directory / "prometheus.yaml").write_text(config.replace("groundsteer:8000", f"127.0.0.1:{server.port}"))
    rules = (CHART_DIRECTORY / "files/alerts.yaml").read_text()
    (directory / "alerts.yaml").write_text(re.sub(r"for: \d+m", "for: 2s", rules))
    address = f"127.0.0.1:{reserve_port()}"
    flags = (
        f"--config.file={directory}/prometheus.yaml",
        f"--storage.tsdb.path={directory}/data",
        f"--web.listen-address={address}",
    )

    def query_series(query):
        with suppress(httpx.TransportError, json.JSONDecodeError):
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
            return [series for series in response.json()["data"]["result"] if series["value"][1] != "NaN"]

    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL) as prometheus:
        try:
            wait_until(lambda: query_series("up == 1"), 60)
            yield query_series
        finally:
            prometheus.terminate()


def test_every_dashboard_query_returns_data_from_a_real_prometheus(rollout_server, tmp_path):
    panels = json.loads((CHART_DIRECTORY / "files/dashboard.json").read_text())["panels"]
    targets = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    queries = {re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "1m")) for query in targets}
    queries |= set(
        re.findall(r"(?:vllm:|groundsteer_)\w+", (CHART_DIRECTORY / "files/alerts.yaml").read_text())
    )
    (rollout_server.profile_dir / "damaged.safetensors").write_text("")

    def poll_remaining_queries():
        for steering in (ALL_METHODS | {"retract": {}}, True, False, None):
            rollout_server.chat(build_user_messages("Hi", THUMBNAILS[0]), steering=steering)
        # A random model answers no verification query, but a blank image scores this premise without one.
        rollout_server.chat(
            build_user_messages("Read the text.", Image.new("RGB", (96, 64), "white")),
            steering={"abstain": {}},
        )
        rollout_server.chat(
            build_user_messages("Hi", THUMBNAILS[0]),
            steering={"fields": True, "verify": True},
            structured_outputs={"choice": ['{"pet": "cat"}']},
            max_tokens=20,
        )
        queries.difference_update([query for query in queries if query_series(query)])
        return not queries

    with run_prometheus(rollout_server, tmp_path) as query_series, suppress(AssertionError):
        wait_until(poll_remaining_queries, 90)
    assert not queries


def test_only_a_profile_that_collapses_completions_raises_the_alert(tiny_model, rollout_server, tmp_path):
    def send_requests(request_count):
        map_concurrently(
            lambda _: rollout_server.chat(build_user_messages("Hi", THUMBNAILS[0])), range(request_count), 8
        )

    def get_firing_defects():
        alerts = query_series('ALERTS{alertname="GroundsteerSteeredRepliesWorse", alertstate="firing"}')
        return [alert["metric"]["fault"] for alert in alerts]

    base_profile = tiny_model.profiles["middle"]
    lm_head_weight = tiny_model.reference.model.get_output_embeddings().weight.detach()
    eos_rules = Rules.from_revis_vector(
        1e3 * lm_head_weight[tiny_model.reference.processor.tokenizer.eos_token_id]
    )
    collapsing_profile = Profile(
        base_profile.metadata,
        base_profile.basis,
        base_profile.rules | {("revis", 1): eos_rules},
    )
    with run_prometheus(rollout_server, tmp_path) as query_series:
        send_requests(120)
        wait_until(lambda: len(query_series("groundsteer:arm_replies:30m")) == 2, 30)
        assert not query_series('ALERTS{alertname="GroundsteerSteeredRepliesWorse"}')
        collapsing_profile.save(rollout_server.profile_dir / "middle.safetensors")
        rollout_server.wait_for_profile("middle", collapsing_profile)
        send_requests(120)
        wait_until(lambda: get_firing_defects() == ["collapse"], 30)
