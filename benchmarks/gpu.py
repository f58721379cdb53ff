"""Every GPU row of docs/performance.md. It needs a GPU with 80 GB.

With no GPU, the same steps run once at a small size, as a check of the script.

python -m benchmarks.gpu [exactness] [ops] [serving] [default --images DIR] [--rounds N]
"""

import argparse
import random
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path

from groundsteer.vllm_adapter import cpu

cpu.activate_if_needed()

import numpy as np
from PIL import Image

from benchmarks import ops, shapes
from benchmarks.bursts import Burst, run_interleaved_bursts
from benchmarks.serving import (
    PROMPT,
    URLS,
    create_cached_image_burst,
)
from benchmarks.timing import (
    format_quartiles,
    interleave_trials,
)
from groundsteer.datasets.images import find_images
from tests import models
from tests.servers import (
    HAS_GPU,
    STOCK_VLLM_COMMAND,
    Server,
    build_user_messages,
    encode_data_url,
    map_concurrently,
)
from tests.tiny import TinyModel

CLIENTS, TOKENS = ((1, 16, 64, 256), 128) if HAS_GPU else ((2,), 4)
GRAPHS = ("PIECEWISE", "FULL") if HAS_GPU else ("NONE",)


def build_open_gate_settings(alpha):
    open_gate = {"alpha": alpha, "threshold": -1.0}
    return {"mgap": {"alpha": alpha}, "revis": open_gate, "guard": open_gate}


VARIANTS = {
    "false": lambda index: False,
    "every gate": lambda index: build_open_gate_settings(1.0),
    "distinct settings": lambda index: build_open_gate_settings(1 + index / 1000),
    # Every claim is scored and buffered. Random weights give no meaningful retraction rate.
    "and retract": lambda index: build_open_gate_settings(1.0) | {"retract": {"threshold": 1.0}},
}


def check_exactness(tiny_model, servers):
    for mode, server in servers.items():
        choices = tiny_model.check_mixed_batch(server, 48 if HAS_GPU else 4)
        print(f"CUDA graphs {mode}: {len(choices)} mixed requests match transformers", flush=True)


def create_server_pair(shape):
    flags = *shape.flags, "--load-format", "dummy", "--dtype", "bfloat16", "--max-model-len", "2048"
    flags += "--limit-mm-per-prompt", {"image": 1, "video": 0}, "--max-num-seqs", str(max(CLIENTS))
    flags += () if HAS_GPU else ("--enforce-eager",)
    steered = Server(shape.model, "--profile", shape.profile, *flags)
    return steered, Server(shape.model, *flags, command=STOCK_VLLM_COMMAND)


def measure_serving(name, steered, stock, rounds):
    report = steered.get_choice(
        build_user_messages(PROMPT, URLS[0]), steering=build_open_gate_settings(1.0), ignore_eos=True
    )["steering"]
    assert report["methods"]["guard"]["active_tokens"] == report["tokens"], report

    def run_trial(server, steering, clients, _):
        return run_interleaved_bursts(create_cached_image_burst(server, steering, clients, TOKENS))[0]

    configurations = {"stock": (stock, VARIANTS["false"])} | {
        entry: (steered, VARIANTS[entry]) for entry in VARIANTS
    }
    for clients in CLIENTS:
        runs = interleave_trials(
            {entry: partial(run_trial, *side, clients) for entry, side in configurations.items()}, rounds
        )
        rate, first_token_seconds = np.median(runs["stock"], 0)
        print(
            f"{name}, {clients} clients: stock gives {rate:.0f} tokens/s, "
            f"the first after {first_token_seconds:.3f} s"
        )
        for variant in VARIANTS:
            rates, first_token_times = (runs[variant] / runs["stock"]).T
            print(
                f"  {variant:12}: throughput {format_quartiles(rates)}, "
                f"first token {format_quartiles(first_token_times, 2)}",
                flush=True,
            )


def create_real_server_pair():
    """SmolVLM with its weights and shipped profile. On a GPU it reads images at its own resolution."""
    flags = models.SMOLVLM, "--max-num-seqs", str(max(CLIENTS))
    if HAS_GPU:
        flags += "--kv-cache-memory-bytes", "12G"
    else:
        flags += "--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "512M"
        flags += "--mm-processor-kwargs", {"size": {"longest_edge": 512}}
    return Server(*flags), Server(*flags, command=STOCK_VLLM_COMMAND)


def measure_default(steered, stock, image_directory, rounds):
    """The default steering on real images, in delivered tokens."""
    paths = cycle(image.path for image in find_images(image_directory))

    def create_burst(server, steering, urls):
        bodies = [
            server.build_body(build_user_messages(PROMPT, url), steering=steering, max_tokens=TOKENS)
            for url in urls
        ]
        return Burst(server, bodies)

    for clients in CLIENTS:
        ratios = defaultdict(list)
        for round_index in range(rounds):
            # A distinct angle makes the image new to every cache.
            images = (Image.open(next(paths)).convert("RGB").rotate(random.random()) for _ in range(clients))
            urls = [encode_data_url(image, "JPEG") for image in images]
            for name in ("new images", "cached images"):
                bursts = create_burst(stock, False, urls), create_burst(steered, True, urls)
                # Run one after the other: a paused process's kernels would continue on the GPU.
                order = slice(None, None, -1 if round_index % 2 else 1)
                baseline, result = [run_interleaved_bursts(burst)[0] for burst in bursts[order]][order]
                ratios[name].append(result / baseline)
        for name, results in ratios.items():
            rates, first_token_times = np.transpose(results)
            print(
                f"The default, {clients} clients, {name}: throughput {format_quartiles(rates)}, "
                f"first token {format_quartiles(first_token_times, 2)}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["exactness", "ops", "serving"])
    parser.add_argument("--rounds", type=int, default=5 if HAS_GPU else 1)
    parser.add_argument("--images", type=Path, help="a directory of photographs, for the part `default`")
    args = parser.parse_args()
    if "default" in args.parts and not args.images:
        parser.error("the part `default` needs --images")
    with ExitStack() as stack:
        directory, exactness_servers, timed_servers = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            {},
            {},
        )
        if "exactness" in args.parts:
            tiny_model = TinyModel(directory, "qwen2.5-vl")
            exactness_servers = {
                mode: tiny_model.create_server("--compilation-config", {"cudagraph_mode": mode})
                for mode in GRAPHS
            }
        if "serving" in args.parts:
            sizes = [
                shapes.build_qwen_shape(directory, is_small=not HAS_GPU),
                *([shapes.build_smolvlm_shape(directory)] if HAS_GPU else []),
            ]
            timed_servers = {shape.name: create_server_pair(shape) for shape in sizes}
        real_servers = create_real_server_pair() if "default" in args.parts else ()
        # They start side by side, and nothing is timed until all are idle.
        map_concurrently(
            stack.enter_context,
            [
                *exactness_servers.values(),
                *(entry for both in timed_servers.values() for entry in both),
                *real_servers,
            ],
        )
        if exactness_servers:
            check_exactness(tiny_model, exactness_servers)
        if "ops" in args.parts:
            ops.main(**{} if HAS_GPU else {"batches": (2,), "vocabulary": 4096})
        if real_servers:
            measure_default(*real_servers, args.images, args.rounds)
        for name, servers in timed_servers.items():
            measure_serving(name, *servers, args.rounds)


if __name__ == "__main__":
    main()
