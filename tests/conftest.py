"""Shared servers, and the test order that keeps at most two servers running at once."""

import pytest

from groundsteer.vllm_adapter import cpu

# Before anything imports Triton or vLLM.
cpu.activate_if_needed()
pytest.register_assert_rewrite("tests.reference", "tests.tiny", "tests.servers")

# In the order in which their tests run. Each server is stopped after its last test.
SHARED_SERVERS = ("rollout_server", "server", "small_cache_server")
# A test needs an engine if it, or one of its fixtures, calls one of these.
ENGINE_STARTERS = frozenset({"Server", "create_server", "run_cli", "run_llm_script", "start_batch"})
running_servers = {}


def needs_engine(item):
    fixtures = (definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values())
    return any(ENGINE_STARTERS & set(function.__code__.co_names) for function in (item.function, *fixtures))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    server_indices = {item.path: set() for item in items}
    for item in items:
        if needs_engine(item):
            item.add_marker("engine")
        server_indices[item.path] |= {i for i, name in enumerate(SHARED_SERVERS) if name in item.fixturenames}
    # By file, so that module fixtures are set up once. Files that use no shared server come first.
    items.sort(key=lambda item: min(indices := server_indices[item.path] or {-1}) + max(indices))


# Last, so that the test's own fixtures are finalized while the server runs.
@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    if running_servers:
        remaining_items = item.session.items[item.session.items.index(item) + 1 :]
        for name in list(running_servers):
            if not any(name in remaining.fixturenames for remaining in remaining_items):
                running_servers.pop(name).stop()


def run_shared_server(request, server):
    with server:
        running_servers[request.fixturename] = server
        yield server


@pytest.fixture
def coco_mirror(monkeypatch, tmp_path):
    from tests.coco_mirror import run_mirror

    yield from run_mirror(monkeypatch, tmp_path / "cache")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import TinyModel

    return TinyModel(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(request, tiny_model):
    """The tiny model with an API key, limits and a tool parser."""
    flags = "--max-body-mb", "8", "--max-num-seqs", "256", "--max-num-queued-reqs", "320"
    flags += "--enable-prompt-tokens-details", "--allow-private-host", "localhost"
    flags += "--enable-auto-tool-choice", "--tool-call-parser", "pythonic"
    # If the grammar allows it, a random model generates whitespace until `max_tokens`.
    flags += "--structured-outputs-config", {"backend": "xgrammar", "disable_any_whitespace": True}
    yield from run_shared_server(request, tiny_model.create_server(*flags, key="secret"))


@pytest.fixture(scope="session")
def small_cache_server(request, tiny_model):
    """Async scheduling, prefill chunks of 16 tokens, and a KV cache that forces preemption."""
    flags = "--max-num-batched-tokens", "16", "--max-num-seqs", "8", "--num-gpu-blocks-override", "16"
    flags += "--max-model-len", "160", "--async-scheduling"
    yield from run_shared_server(
        request, tiny_model.create_server(*flags, env={"GROUNDSTEER_CPU_ASYNC": "1"})
    )


@pytest.fixture(scope="session")
def rollout_server(request, tiny_model, tmp_path_factory):
    """Half of the users get the default steering, and a profile directory is watched."""
    from tests.tiny import DEFAULT_STEERING

    profile_directory = tmp_path_factory.mktemp("watched")
    flags = "--served-model-name", "mine", "org/mine:7b"
    flags += "--default-steering", DEFAULT_STEERING, "--steer-share", "0.5"
    server = tiny_model.create_server(*flags, "--profile-dir", profile_directory, "--profile-slots", "10")
    server.profile_dir = profile_directory
    yield from run_shared_server(request, server)
