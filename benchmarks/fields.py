"""The throughput that `fields` keeps against stock vLLM, with and without verification queries.

python -m benchmarks.fields [--rounds N]
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.bursts import Burst, run_interleaved_bursts
from benchmarks.timing import format_quartiles
from groundsteer.datasets.field_labels import build_extraction_prompt
from groundsteer.datasets.rendered_documents import render_documents
from groundsteer.vllm_adapter import cpu
from tests.models import SMOLVLM
from tests.servers import HAS_GPU, STOCK_VLLM_COMMAND, Server, build_user_messages, map_concurrently

CLIENT_COUNT = 16
# Neither calibration nor evaluation uses these documents.
FIRST_SEED = 100
# With this threshold, abstain runs in place of the recommended methods and the replies stay the same.
SCORE_ONLY = {"fields": True, "abstain": {"threshold": 1.0}}
VARIANTS = {"fields": SCORE_ONLY, "fields and verify": SCORE_ONLY | {"verify": True}}


def build_request(record, key_multiple):
    """Ask for each of the document's four keys `key_multiple` times, under distinct names."""
    prompt = build_extraction_prompt(record)
    keys = [f"{key} {index}" if index else key for index in range(key_multiple) for key in record.fields]
    properties = {key: {"type": ["string", "null"], "maxLength": 32} for key in keys}
    schema = {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}
    return {
        "messages": build_user_messages(prompt.text, Image.open(record.path)),
        "response_format": {"type": "json_schema", "json_schema": {"name": "fields", "schema": schema}},
        "max_tokens": prompt.max_tokens * key_multiple,
        "ignore_eos": False,
    }


def measure_ratios(servers, requests):
    """Return each variant's requests per second over those of the first server."""
    bursts = [
        Burst(server, [server.build_body(**request, steering=steering) for request in requests])
        for server, steering in zip(servers, [False, *VARIANTS.values()])
    ]
    rates = run_interleaved_bursts(*bursts)[:, 0]
    return rates[1:] / rates[0]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    flags = SMOLVLM, "--mm-processor-kwargs", json.dumps({"size": {"longest_edge": 512}})
    flags += "--structured-outputs-config", {"backend": "xgrammar", "disable_any_whitespace": True}
    flags += () if HAS_GPU else ("--enforce-eager", "--kv-cache-memory-bytes", "1G")
    stock = Server(*flags, command=STOCK_VLLM_COMMAND, env={cpu.FAST_ENCODER_ENV_VAR: "1"})
    servers, ratios = [stock, *(Server(*flags) for _ in VARIANTS)], {}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        map_concurrently(stack.enter_context, servers)
        measure_ratios(servers, [build_request(render_documents(directory, 1, FIRST_SEED - 1)[0], 1)])
        for seed in range(FIRST_SEED, FIRST_SEED + args.rounds):
            records = render_documents(directory, CLIENT_COUNT, seed)
            for name, key_multiple in (("4 fields, new images", 1), ("40 fields, cached images", 10)):
                requests = [build_request(record, key_multiple) for record in records]
                ratios.setdefault(name, []).append(measure_ratios(servers, requests))
                print(f"{name}: {ratios[name][-1].round(3)}", flush=True)
    for name, rounds in ratios.items():
        for variant, values in zip(VARIANTS, np.transpose(rounds)):
            print(f"{CLIENT_COUNT} clients, {name}, {variant}: throughput {format_quartiles(values)}")


if __name__ == "__main__":
    main()
