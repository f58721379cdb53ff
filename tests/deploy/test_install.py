"""The package, installed outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.servers import Server, build_user_messages
from tests.tiny import IMAGES

# Resolves symlinks in a home directory, which another user may not have permission to traverse.
PYTHON_EXECUTABLE = Path(sys.executable).resolve()


@pytest.fixture
def root():
    """A temporary directory that every user can traverse."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def install_package(root, source):
    subprocess.run(["uv", "venv", "-q", "--python", PYTHON_EXECUTABLE, root / "env"], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--python", root / "env/bin/python", source], check=True)


def assert_steered(server):
    choice = server.get_choice(
        build_user_messages("Describe this image in detail.", IMAGES[0]), max_tokens=48
    )
    assert "cat" in choice["message"]["content"] and choice["steering"]["methods"]["guard"]["active_tokens"]
    assert server.http.get("/playground/app.js").is_success


def assert_installed_package_steers(root, source):
    install_package(root, source)
    with Server(command=[root / "env/bin/groundsteer", "serve"], cwd=root) as server:
        assert_steered(server)


@pytest.mark.deploy
def test_an_install_from_a_wheel_serves_a_steered_completion(root):
    subprocess.run(["uv", "build", "-q", "--wheel", "-o", root], check=True)
    assert_installed_package_steers(root, next(root.glob("*.whl")))


@pytest.mark.matrix
def test_an_install_from_git_serves_a_steered_completion(root):
    assert_installed_package_steers(root, f"git+{Path.cwd().as_uri()}")


@pytest.mark.matrix
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become the image's user")
def test_the_dockerfile_steps_start_a_healthy_non_root_server(root):
    """Each step runs with its paths moved under `root`. vLLM's wheel replaces the base image."""
    text = re.sub(r"(?<=[ =])/(opt|cache)\b", rf"{root}/\1", Path("Dockerfile").read_text())
    text = text.replace("\\\n", "").replace("useradd", f"useradd --prefix {root}")
    (root / "etc").mkdir()
    for name in ("passwd", "group"):
        (root / "etc" / name).touch()
    env = {"PATH": f"{root}/env/bin:{os.environ['PATH']}", "UV_PYTHON": f"{root}/env/bin/python"}
    instructions = {}
    for instruction, arguments in re.findall(r"^([A-Z]+) (.+)", text, re.M):
        instructions[instruction] = arguments
        if instruction == "FROM":
            install_package(root, "vllm==" + arguments.removeprefix("vllm/vllm-openai:v"))
        elif instruction == "COPY":
            *sources, target = map(Path, arguments.split())
            target.mkdir(parents=True, exist_ok=True)
            for source in sources:
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, target)
        elif instruction == "RUN":
            subprocess.run(arguments, shell=True, check=True, env=os.environ | env)
        elif instruction == "ENV":
            env |= dict(pair.split("=") for pair in arguments.split())
    name, _, uid, *_ = (root / "etc/passwd").read_text().split(":")
    assert uid == instructions["USER"]
    setpriv_prefix = ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"]
    command = [*setpriv_prefix, *json.loads(instructions["ENTRYPOINT"].replace("0.0.0.0", "127.0.0.1"))]
    # This user is not in the system's /etc/passwd, so Python reads the name from the environment.
    server = Server(
        command=command, env=env | {"USER": name, "LOGNAME": name}, cwd=instructions["WORKDIR"], key="k"
    )
    health_check = json.loads(
        instructions["HEALTHCHECK"].partition("CMD")[2].replace(instructions["EXPOSE"], str(server.port))
    )
    assert (
        subprocess.run([*setpriv_prefix, *health_check], env=server.env, capture_output=True).returncode == 1
    )
    with server:
        assert psutil.Process(server.process.pid).uids().effective == int(uid)
        assert subprocess.run([*setpriv_prefix, *health_check], env=server.env).returncode == 0
        assert_steered(server)
