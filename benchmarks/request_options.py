"""The throughput that 16 clients keep with each sampling option, on one server.

It steers with guard alone: the number of retractions would vary with the sampled text.

The measure is processor time, which other load on the machine affects less than it does elapsed time.

python -m benchmarks.request_options [--rounds N]
"""

import argparse
from functools import partial

import psutil

from benchmarks.host_cost import get_process_seconds
from benchmarks.serving import PROMPT, URLS
from benchmarks.timing import format_quartiles, interleave_trials
from tests.models import SMOLVLM
from tests.servers import Server, build_user_messages, map_concurrently

CLIENT_COUNT, TOKEN_COUNT = 16, 32
SCHEMA = {"type": "object", "properties": {"caption": {"type": "string"}}, "required": ["caption"]}
EARLIER_TURNS = [
    {"role": "user", "content": "Which colours go well together in a small kitchen?"},
    {"role": "assistant", "content": "White and light wood make a small room look larger."},
] * 20
OPTIONS = {
    "temperature alone": {},
    "top_p": {"top_p": 0.9},
    "top_k": {"top_k": 40},
    "penalties": {"frequency_penalty": 0.3, "presence_penalty": 0.3, "repetition_penalty": 1.1},
    "logit_bias": {"logit_bias": dict.fromkeys(map(str, range(500, 520)), -5)},
    "JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    },
    "20 earlier turns, cached": {"earlier_turns": EARLIER_TURNS},
}


def measure_burst(server, options, _round_index):
    """Return tokens per second of processor time."""
    process, options = psutil.Process(server.process.pid), dict(options)
    earlier_turns = options.pop("earlier_turns", [])

    def read_seconds():
        return sum(get_process_seconds(member.pid) for member in [process, *process.children(recursive=True)])

    def count_tokens(index):
        messages = [*earlier_turns, *build_user_messages(PROMPT, URLS[index % len(URLS)])]
        response = server.chat(messages, temperature=0.7, seed=index, max_tokens=TOKEN_COUNT, **options)
        return response["usage"]["completion_tokens"]

    start_seconds = read_seconds()
    token_count = sum(map_concurrently(count_tokens, range(CLIENT_COUNT)))
    return token_count / (read_seconds() - start_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Server(SMOLVLM, "--kv-cache-memory-bytes", "512M", "--default-steering", {"guard": {}}) as server:
        trials = {name: partial(measure_burst, server, options) for name, options in OPTIONS.items()}
        rates = interleave_trials(trials, args.rounds)
    baseline = rates.pop("temperature alone")
    for name, option_rates in rates.items():
        print(f"{name}: {format_quartiles(option_rates / baseline, 2)}")


if __name__ == "__main__":
    main()
