"""The modules in which long error messages are truncated."""

from importlib.util import find_spec
from pathlib import Path

from groundsteer.vllm_adapter.patches.error_messages import COHERE_IMPORTERS, IMPORTERS


def test_every_http_module_that_sanitizes_messages_is_patched():
    root = Path(find_spec("vllm").origin).parent / "entrypoints"
    paths = (path for path in root.rglob("*.py") if "import sanitize_message" in path.read_text())
    importers = {".".join(path.relative_to(root).with_suffix("").parts) for path in paths}
    # The realtime API serves speech models over a WebSocket.
    assert importers - {"speech_to_text.realtime.connection"} == {*IMPORTERS, *COHERE_IMPORTERS}
