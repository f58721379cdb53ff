"""Ties the lifetime of an embedded server's engine to the process that started it."""

import multiprocessing
import os
import signal
import threading

# Set while `EmbeddedServer` spawns its engine.
EMBEDDED_ENV_VAR = "GROUNDSTEER_EMBEDDED_ENGINE"


def bind_engine_to_parent() -> None:
    """In an embedded engine core, stop when the parent exits, and not when it is only interrupted.

    vLLM's engine outlives a parent that is killed, and keeps its GPU memory.
    """
    parent = multiprocessing.parent_process()
    is_engine_core = multiprocessing.current_process().name.startswith("EngineCore")
    if not (parent and is_engine_core and EMBEDDED_ENV_VAR in os.environ):
        return

    def stop_after_parent() -> None:
        parent.join()
        # vLLM's handler also stops the workers.
        os.kill(os.getpid(), signal.SIGINT)

    # A terminal or a notebook sends Ctrl-C to the parent's whole process group.
    os.setsid()
    threading.Thread(target=stop_after_parent, name="groundsteer-parent-monitor", daemon=True).start()
