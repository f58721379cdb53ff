"""The default steering on a CPU, against llama.cpp's server with no steering, on SmolVLM-256M.

Convert the model and its projector with llama.cpp's convert_hf_to_gguf.py. Set the projector's
`clip.vision.preproc_image_size` to 0, so that llama.cpp reads an image as two tiles.

python -m benchmarks.llama_cpp LLAMA_SERVER MODEL_GGUF PROJECTOR_GGUF [--rounds N]
"""

import argparse
import os

import numpy as np

from benchmarks.bursts import run_interleaved_bursts
from benchmarks.serving import PROMPT, URLS, VARIANTS, create_cached_image_burst, create_new_image_burst
from benchmarks.timing import format_quartiles
from tests.models import SMOLVLM
from tests.servers import Server, build_user_messages

CLIENTS, TOKENS = (1, 16), 64
DEFAULT = VARIANTS["default"]


def main():
    parser = argparse.ArgumentParser()
    for name in ("server", "model", "projector"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    flags = "--model", args.model, "--mmproj", args.projector, "--threads", str(os.cpu_count())
    flags += "--parallel", str(max(CLIENTS)), "--ctx-size", str(512 * max(CLIENTS))
    with Server(SMOLVLM) as steered, Server(*flags, command=[args.server]) as llama_cpp:
        servers = steered, llama_cpp
        prompt_token_counts = [
            server.chat(build_user_messages(PROMPT, URLS[0]))["usage"]["prompt_tokens"] for server in servers
        ]
        print("Tokens in a prompt: {} here, {} in llama.cpp".format(*prompt_token_counts))
        for clients in CLIENTS:
            run_interleaved_bursts(
                *(create_cached_image_burst(server, DEFAULT, clients, 2) for server in servers)
            )
            for images in ("cached", "new"):
                runs = []
                for round_index in range(args.rounds):
                    shape = DEFAULT, clients, TOKENS
                    bursts = [
                        create_new_image_burst(server, *shape, clients + round_index + 1)
                        if images == "new"
                        else create_cached_image_burst(server, *shape)
                        for server in servers
                    ]
                    runs.append(run_interleaved_bursts(*bursts)[:, 0])
                steered_rates, llama_cpp_rates = np.transpose(runs)
                print(
                    f"{clients} clients, {images} images: "
                    f"{format_quartiles(steered_rates / llama_cpp_rates, 2)} times llama.cpp's "
                    f"{np.median(llama_cpp_rates):.0f} tokens/s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
