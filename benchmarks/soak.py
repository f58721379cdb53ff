"""Mixed requests on loopback, with disconnects and a tenth malformed. Exits with 1 unless every check holds.

python -m benchmarks.soak [REQUESTS]
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil

from groundsteer.vllm_adapter import cpu
from tests import models
from tests.servers import build_user_messages, encode_data_url, map_concurrently
from tests.tiny import TEXTS, THUMBNAILS, TinyModel

SLOTS, ROUNDS = 32, 10
URLS = [encode_data_url(image) for image in THUMBNAILS]
MALFORMED = [
    {"steering": {"guard": {"alpha": 99}}},
    {"steering": {"profile": "\ud800"}},
    {"steering": []},
    {"steering": {"mgap": {"lambda": float("inf")}}},
    {"messages": build_user_messages("Hi", "data:image/png;base64,AAAA")},
    {"messages": 7},
    {"n": 10**6},
    {"vllm_xargs": {"groundsteer": 1}},
    None,
]


def send_request(server, tiny, seed):
    rng, counts = random.Random(seed), Counter()
    messages, draw = (
        build_user_messages(rng.choice(TEXTS), *rng.sample(URLS, rng.randint(0, 2))),
        rng.random(),
    )
    if draw < 0.1:
        malformed_fields = rng.choice(MALFORMED)
        body = (
            json.dumps(server.build_body(messages) | malformed_fields)
            if malformed_fields
            else '{"messages": ['
        )
        response = server.http.post(
            "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
        )
        return Counter({f"malformed, {response.status_code}": 1})
    if draw < 0.2:
        # On a separate profile: a client that disconnects cannot know how many tokens were generated.
        with closing(
            server.stream(
                messages, steering={"profile": "ends", "vector": {}}, max_tokens=200, ignore_eos=True
            )
        ) as chunks:
            next(chunks)
        return Counter(disconnected=1)
    steering = rng.choice(
        [
            False,
            True,
            *[models.create_random_settings(rng, tiny.profiles["middle"]) | {"trace": rng.random() < 0.5}]
            * 3,
        ]
    )
    fields = {
        "steering": steering,
        "max_tokens": rng.randint(1, 8),
        "n": rng.choice([1, 1, 1, 2]),
        "temperature": 0.7,
    }
    responses = list(server.stream(messages, **fields)) if draw < 0.5 else [server.chat(messages, **fields)]
    for report in (choice.get("steering", {}) for response in responses for choice in response["choices"]):
        for method in report.get("methods", {}).values():
            counts.update(tokens=report["tokens"], active=method["active_tokens"])
    return counts + Counter(answered=1)


def main(requests=20_000):
    cpu.activate_if_needed()
    with tempfile.TemporaryDirectory() as directory:
        tiny, counts, memory = TinyModel(Path(directory)), Counter(), []
        with tiny.create_server("--max-num-seqs", str(SLOTS)) as server:
            root_process, start, requests_per_round = (
                psutil.Process(server.process.pid),
                time.perf_counter(),
                requests // ROUNDS,
            )
            for round_index in range(ROUNDS):
                counts += sum(
                    map_concurrently(
                        lambda seed: send_request(server, tiny, seed),
                        range(round_index * requests_per_round, (round_index + 1) * requests_per_round),
                        48,
                    ),
                    Counter(),
                )
                server.wait_idle()
                memory.append(
                    sum(
                        p.memory_full_info().uss
                        for p in [root_process, *root_process.children(recursive=True)]
                    )
                    >> 20
                )
            seconds = time.perf_counter() - start
            counted = [
                server.get_metric(f"groundsteer_{name}_total", profile="middle")
                for name in ("tokens", "gate_active_tokens")
            ]
            # With a slot lost, the runner would fail when the scheduler fills them all.
            all_slots_response = server.chat(
                build_user_messages("Hi"), n=SLOTS, temperature=1, max_tokens=20, ignore_eos=True
            )
            checks = {
                "no 5xx": not server.get_metric("http_requests_total", status="5xx")
                and "Traceback" not in server.log,
                "every malformed request got a 400": [name for name in counts if "malformed" in name]
                == ["malformed, 400"],
                "memory within 3% over the second half": max(memory[5:]) < 1.03 * memory[4],
                "no leaked slot or block": len(all_slots_response["choices"]) == SLOTS
                and not server.wait_idle()
                and not server.get_metric("vllm:kv_cache_usage_perc"),
                "counters agree with the replies": counted == [counts["tokens"], counts["active"]],
            }
    print(f"{dict(counts)} in {seconds:.0f} s\nMB by tenth: {memory}")
    print("\n".join(f"{'ok' if passed else 'FAILED'}: {name}" for name, passed in checks.items()))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
