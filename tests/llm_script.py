"""A user's script, with no `__main__` guard and no `shutdown`. It makes the calls in a pickle file.

It has a process of its own, because `LLM` sets environment variables and patches vLLM.
"""

import asyncio
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from groundsteer import LLM, SamplingParams

# A shell starts a background job with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
path = Path(sys.argv[1])
engine_args, calls = pickle.loads(path.read_bytes())
llm = LLM(**engine_args)

# Ctrl-C, as a terminal or a notebook sends it. The calls below need the engine to survive it.
threading.Timer(0.3, os.killpg, (0, signal.SIGINT)).start()
with suppress(KeyboardInterrupt):
    llm.generate(["Hello"] * 2000, SamplingParams(max_tokens=400, ignore_eos=True), use_tqdm=False)


async def make_call(method, arguments):
    """This runs inside an event loop, as a notebook's cell does."""
    try:
        return getattr(llm, method)(**arguments)
    except Exception as error:
        return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


results = {name: asyncio.run(make_call(*call)) for name, call in calls.items()}
results["engine_pids"] = [process.pid for process in multiprocessing.active_children()]
path.write_bytes(pickle.dumps(results))
