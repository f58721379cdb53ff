"""The server against stock vLLM, against transformers, and against transformers with hooks.

python -m benchmarks.serving [PART ...] [--rounds N] [--starts N]
"""

import argparse
import json
import time
from collections import defaultdict
from functools import partial
from itertools import cycle, product
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import torch
from PIL import Image

from benchmarks.bursts import Burst, run_interleaved_bursts
from benchmarks.timing import format_quartiles, interleave_trials
from calibration_artifacts.profile import Profile
from groundsteer.datasets.images import find_images
from groundsteer.steering.profile_loader import find_shipped_path
from groundsteer.vllm_adapter import cpu
from tests.models import SMOLVLM
from tests.reference import ReferenceModel
from tests.servers import HAS_GPU, STOCK_VLLM_COMMAND, Server, build_user_messages, encode_data_url
from tests.tiny import IMAGES

PROMPT = "Describe this image in detail."
PARTS = ["captions", "overhead", "papers", "precision", "scaling", "startup"]
CAPTIONS = 48
# Unequal, as real ones are. Equal ones would start and end in step on stock vLLM alone.
CAPTION_LENGTHS = range(96, 161, 8)
ALL_METHODS = {"mgap": {}, "revis": {}, "guard": {}}
URLS = [encode_data_url(image, "JPEG") for image in IMAGES]


VARIANTS = {
    "false": lambda index: False,
    "default": lambda index: True,
    "all three": lambda index: ALL_METHODS,
    "distinct settings": lambda index: {method: {"alpha": 1 + index / 1000} for method in ALL_METHODS},
    "trace": lambda index: ALL_METHODS | {"trace": True},
}
PLAIN, STEERED = VARIANTS["false"], VARIANTS["all three"]


def create_uncached_image(round_index, index):
    """An image that no cache holds."""
    return IMAGES[index % len(IMAGES)].rotate(round_index + index / 100)


def load_directory_image(directory, round_index, index):
    images = find_images(directory)
    return Image.open(images[(round_index * CAPTIONS + index) % len(images)].path).convert("RGB")


def create_cached_image_burst(server, steering, clients, tokens, text=PROMPT, images=1, salted=False):
    """The images' encodings are cached, so decoding dominates: the worst case for steering's overhead."""
    bodies = [
        server.build_body(
            build_user_messages(text, *[URLS[i % 3]] * images), steering=steering(i), max_tokens=tokens
        )
        for i in range(clients)
    ]
    return Burst(server, [body | {"cache_salt": uuid4().hex} if salted else body for body in bodies])


def create_new_image_burst(server, steering, clients, tokens, round_index):
    urls = [encode_data_url(create_uncached_image(round_index, index), "JPEG") for index in range(clients)]
    return Burst(
        server,
        [
            server.build_body(build_user_messages(PROMPT, url), steering=steering(i), max_tokens=tokens)
            for i, url in enumerate(urls)
        ],
    )


def compare_bursts(stock, other, round_index):
    """Return stock's throughput and time to first token, then the other's ratios to them."""
    base, result = (
        run_interleaved_bursts(stock, other)
        if round_index % 2
        else run_interleaved_bursts(other, stock)[::-1]
    )
    return [*base, *result / base]


def measure_captions(steered, stock, images, rounds):
    """16 clients ask for whole captions, which are long enough for retract to act. In delivered tokens."""

    def create_burst(server, steering, urls):
        bodies = [
            server.build_body(build_user_messages(PROMPT, url), steering=steering, max_tokens=tokens)
            for url, tokens in zip(urls, cycle(CAPTION_LENGTHS))
        ]
        return Burst(server, bodies, clients=16)

    results = defaultdict(list)
    for round_index in range(rounds):
        urls = [encode_data_url(images(round_index, index), "JPEG") for index in range(CAPTIONS)]
        for name in ("new images", "cached images"):
            results[name].append(
                compare_bursts(
                    create_burst(stock, False, urls), create_burst(steered, True, urls), round_index
                )[2]
            )
    for name, ratios in results.items():
        print(f"The default at 16 clients, {name}: throughput {format_quartiles(ratios)}", flush=True)


def measure_precision(float32_server, others, rounds):
    """Requests a second on new images at 16 clients, over those of a server that is all in float32."""
    for tokens in (4, 32):
        bursts = partial(create_new_image_burst, steering=VARIANTS["default"], clients=16, tokens=tokens)
        servers = float32_server, *others.values()
        runs = np.array(
            [
                run_interleaved_bursts(
                    *(
                        bursts(server_under_test, round_index=tokens + round_index)
                        for server_under_test in servers
                    )
                )[:, 0]
                for round_index in range(rounds)
            ]
        )
        for name, rates in zip(others, runs.T[1:]):
            print(f"{tokens} tokens, {name}: {format_quartiles(rates / runs[:, 0], 2)}x", flush=True)


def measure_overhead(steered, stock, rounds, starts):
    """Two identical servers differ by a few percent for as long as they run, so each start is a sample."""
    results = defaultdict(list)
    for _ in range(starts):
        with steered() as steering, stock() as base, stock() as control:
            variants = {"stock again": (control, PLAIN)} | {n: (steering, v) for n, v in VARIANTS.items()}
            for clients, repeats in ((1, 2), (16, 1), (64, 1)):
                run_interleaved_bursts(
                    *(
                        create_cached_image_burst(server, STEERED, clients, 4)
                        for server in (steering, base, control)
                    )
                )
                for round_index, (name, variant) in product(range(rounds * repeats), variants.items()):
                    pair = (
                        create_cached_image_burst(*side, clients, 24) for side in ((base, PLAIN), variant)
                    )
                    results[clients, name].append(compare_bursts(*pair, round_index))
                for round_index in range(1, 7 if clients == 1 else 2):
                    sides = (base, PLAIN), (steering, STEERED)
                    pair = (
                        create_new_image_burst(*side, clients, 32, clients + round_index) for side in sides
                    )
                    results[clients, "new images"].append(compare_bursts(*pair, round_index))
    for (clients, name), runs in results.items():
        rate, first_token, rate_ratio, first_ratio = np.transpose(runs)
        print(
            f"{clients:2} requests, {name:12}: "
            f"throughput {format_quartiles(rate_ratio)} of {np.median(rate):.0f} "
            f"tokens/s, first token {format_quartiles(first_ratio, 2)} of {np.median(first_token):.2f} s",
            flush=True,
        )


def measure_papers(steered, model, profile, dtype, rounds):
    reference, tokens = ReferenceModel(model, **profile.metadata.model.preprocessing), 64
    device = "cuda" if HAS_GPU else "cpu"
    reference.model.to(device, dtype)
    reference.words, reference.answers = reference.words.to(device), reference.answers.to(device)
    profile = SimpleNamespace(
        metadata=profile.metadata,
        basis=profile.basis.to(device, dtype),
        rules={key: [part.to(device, dtype) for part in rules] for key, rules in profile.rules.items()},
    )
    settings = {method: getattr(profile.metadata, method).model_dump() for method in ALL_METHODS}

    def time_call(function):
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    def build_inputs(*args):
        return {
            name: value.to(reference.model.device) for name, value in reference.build_inputs(*args).items()
        }

    def run_hooks(round_index):
        first_token, end_to_end = (
            time_call(
                lambda n=n: reference.generate(
                    build_inputs(PROMPT, create_uncached_image(round_index, 0)), profile, settings, n
                )
            )
            for n in (1, tokens)
        )
        return (tokens - 1) / (end_to_end - first_token), tokens / end_to_end

    def server(round_index):
        end_to_end, decode = (
            run_interleaved_bursts(create_new_image_burst(steered, STEERED, 16, tokens, round_index + 1))[
                0, 0
            ]
            for _ in range(2)
        )
        return decode, end_to_end

    runs = interleave_trials({"hooks": run_hooks, "server": server}, rounds)
    ratio = runs["server"] / runs["hooks"]
    print(
        f"{dtype}, 16 clients against transformers with hooks: "
        f"decode {format_quartiles(ratio[:, 0], 1)}x, whole request "
        f"{format_quartiles(ratio[:, 1], 1)}x"
    )

    def run_transformers(clients, _):
        ids = build_inputs(PROMPT)["input_ids"].repeat(clients, 1)
        return (
            clients
            * 32
            / time_call(
                lambda: reference.model.generate(
                    ids, max_new_tokens=32, min_new_tokens=32, do_sample=False, pad_token_id=0
                )
            )
        )

    for clients in (1, 16):

        def run_server(_, clients=clients):
            return run_interleaved_bursts(create_cached_image_burst(steered, PLAIN, clients, 32, images=0))[
                0, 0
            ]

        runs = interleave_trials({"bare": partial(run_transformers, clients), "server": run_server}, rounds)
        ratio = format_quartiles(runs["server"] / runs["bare"], 2)
        print(f"{clients} requests against a bare transformers loop: {ratio}x", flush=True)


def measure_scaling(steered, many_profiles_server, stock, rounds):
    """Throughput with all three methods on, over stock vLLM's, at ten times the baseline size."""
    cases = {
        "usual": (steered, STEERED, {}),
        "prompt": (steered, STEERED, {"text": PROMPT * 120}),
        "output": (steered, STEERED, {"tokens": 240}),
        "images": (steered, STEERED, {"images": 10}),
        "profiles, one in use": (many_profiles_server, STEERED, {}),
        "profiles, one for each request": (
            many_profiles_server,
            lambda i: ALL_METHODS | {"profile": f"p{3 * i}"},
            {},
        ),
    }
    baseline = {"clients": 4, "tokens": 24, "salted": True}
    run_interleaved_bursts(
        *(
            create_cached_image_burst(server, STEERED, **baseline)
            for server in (steered, many_profiles_server, stock)
        )
    )
    for name, (server, steering, shape) in cases.items():
        sides = (stock, PLAIN), (server, steering)
        runs = [
            compare_bursts(
                *(create_cached_image_burst(*side, **baseline | shape) for side in sides), round_index
            )[2]
            for round_index in range(rounds)
        ]
        print(f"{name}: {format_quartiles(runs)}", flush=True)


def measure_startup(model, engine_flags, rounds):
    def time_startup(create_server, _):
        start = time.perf_counter()
        with create_server():
            return time.perf_counter() - start

    servers = {
        "groundsteer serve": lambda: Server(model),
        "vllm serve": lambda: Server(model, command=STOCK_VLLM_COMMAND),
        "vllm serve with our engine flags": lambda: Server(model, *engine_flags, command=STOCK_VLLM_COMMAND),
    }
    runs = interleave_trials(
        {name: partial(time_startup, create_server) for name, create_server in servers.items()}, rounds
    )
    for name, values in runs.items():
        print(
            f"{name}: {format_quartiles(values, 1)} s; ours takes "
            f"{format_quartiles(runs['groundsteer serve'] / values, 2)} of that"
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument(
        "--dtypes", nargs="+", default=["float32", "bfloat16"], help="for transformers with hooks"
    )
    parser.add_argument("--images", type=Path, help=f"images to caption, {CAPTIONS} for each round")
    args = parser.parse_args()
    profile = Profile.load(path := find_shipped_path(args.model))
    preprocessing_flags = "--mm-processor-kwargs", json.dumps(profile.metadata.model.preprocessing)
    engine_flags = [*preprocessing_flags, "--limit-mm-per-prompt", '{"image": 16}']
    engine_flags += ["--enforce-eager"] if cpu.activate_if_needed() else []
    # Both sides get the same encoder.
    stock = partial(
        Server, args.model, *engine_flags, command=STOCK_VLLM_COMMAND, env={cpu.FAST_ENCODER_ENV_VAR: "1"}
    )
    steered = partial(Server, args.model)
    if "captions" in args.parts:
        with steered() as server, stock() as base:
            measure_captions(
                server,
                base,
                partial(load_directory_image, args.images) if args.images else create_uncached_image,
                args.rounds,
            )
    if "overhead" in args.parts:
        measure_overhead(steered, stock, args.rounds, args.starts)
    for dtype in args.dtypes if "papers" in args.parts else ():
        with Server(args.model, "--dtype", dtype, *preprocessing_flags) as server:
            measure_papers(server, args.model, profile, getattr(torch, dtype), args.rounds)
    if "precision" in args.parts:
        with (
            steered("--dtype", "float32") as float32_server,
            steered() as baseline,
            steered("--dtype", "bfloat16") as bfloat16_server,
        ):
            measure_precision(
                float32_server, {"no flags": baseline, "bfloat16": bfloat16_server}, args.rounds
            )
    if "scaling" in args.parts:
        profile_flags = [f"p{index}={path}" for index in range(10)]
        with (
            steered() as server,
            steered("--profile", *profile_flags) as many_profiles_server,
            stock() as base,
        ):
            measure_scaling(server, many_profiles_server, base, args.rounds)
    if "startup" in args.parts:
        measure_startup(args.model, engine_flags, args.rounds)


if __name__ == "__main__":
    main()
