"""Captions a directory of images with Ray Data, with one `LLM` in each actor.

    python examples/ray_data.py IMAGE_DIRECTORY OUTPUT_DIRECTORY --actors 4 --gpus-per-actor 1

It uses the cluster at RAY_ADDRESS, or else starts a local one. Every node needs groundsteer and `ray[data]`,
and both directories must be shared storage.
"""

import argparse
import io
import json
import os

import ray
from PIL import Image

from groundsteer import DEFAULT_MODEL


class Captioner:
    def __init__(self, model, prompt, engine_args):
        # In the actor, because the import selects the CPU or the GPU, and the driver may have no GPU.
        from groundsteer import LLM, SamplingParams

        self.llm, self.prompt = LLM(model, **engine_args), prompt
        self.params = SamplingParams(temperature=0, max_tokens=128)

    def __call__(self, batch):
        conversations, errors = {}, {}
        for path, data in zip(batch["path"], batch["bytes"]):
            try:
                (image := Image.open(io.BytesIO(data))).load()
            except OSError as error:
                errors[path] = str(error)
                continue
            content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": self.prompt}]
            conversations[path] = [{"role": "user", "content": content}]
        outputs = self.llm.chat(
            list(conversations.values()), self.params, use_tqdm=False, steering={"claims": True}
        )
        completions = [output.outputs[0] for output in outputs]
        # The report is a JSON string, because a column has one schema and a report's keys vary.
        return {
            "path": [*conversations, *errors],
            "caption": [completion.text for completion in completions] + [""] * len(errors),
            "steering": [json.dumps(completion.steering) for completion in completions] + [""] * len(errors),
            "error": [""] * len(completions) + list(errors.values()),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image_directory")
    parser.add_argument("output_directory")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompt", default="Describe this image.")
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--cpus-per-actor", type=int, default=1)
    parser.add_argument("--gpus-per-actor", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--engine-args", type=json.loads, default={}, help="arguments of LLM, as JSON")
    args = parser.parse_args()

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(include_dashboard=False)
    images = ray.data.read_binary_files(
        args.image_directory, include_paths=True, file_extensions=["jpg", "jpeg", "png", "webp"]
    )
    captions = images.map_batches(
        Captioner,
        fn_constructor_args=(args.model, args.prompt, args.engine_args),
        batch_size=args.batch_size,
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_cpus=args.cpus_per_actor,
        num_gpus=args.gpus_per_actor,
    )
    captions.write_json(args.output_directory, mode="error")


if __name__ == "__main__":
    main()
