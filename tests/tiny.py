"""A tiny model with two profiles, and the checks that every engine configuration must pass on it."""

import random
import time

import pytest
from PIL import Image
from skimage import data

from tests import models
from tests.reference import ReferenceModel, assert_matches
from tests.servers import Server, build_user_messages, map_concurrently

IMAGES = [Image.fromarray(load_image()) for load_image in (data.chelsea, data.coffee, data.astronaut)]
THUMBNAILS = [image.resize((96, 64)) for image in IMAGES]
TEXTS = ["Describe it.", "What is here? " * 3, "one two three four five " * 6, "Hello"]
SMALL_ENGINE_FLAGS = (
    "--engine-args",
    '{"max_model_len": 512, "kv_cache_memory_bytes": 100000000, "gpu_memory_utilization": 0.01, '
    '"dtype": "float32"}',
)
ALL_METHODS = {
    "mgap": {"alpha": 2.0, "lambda": 0.1, "rank": 8},
    "revis": {"alpha": 2.0, "threshold": 0.0},
    "guard": {"alpha": 2.0, "threshold": 0.0},
}
DEFAULT_STEERING = {"revis": {"alpha": 3.0, "threshold": -1.0}}


class TinyModel:
    def __init__(self, directory, architecture="smolvlm"):
        self.directory, self.model = directory, models.save_tiny(architecture, directory / "tiny")
        self.profiles = {
            "middle": models.create_random_profile(
                self.model,
                {"revis": [1], "guard": [1, 2], "hindsight": [2], "claim": [2], "absent": [2]},
                recommendation={"guard": {}},
            ),
            "ends": models.create_random_profile(self.model, {"revis": [3], "vector": [0, 2]}, seed=1),
        }
        self.paths = [directory / f"{name}.safetensors" for name in self.profiles]
        for profile, path in zip(self.profiles.values(), self.paths):
            profile.save(path)
        self.reference = ReferenceModel(self.model, has_vision=architecture not in models.TEXT_ONLY)

    def create_server(self, *flags, **options):
        base_flags = "--dtype", "float32", "--kv-cache-memory-bytes", "64M", "--max-model-len", "512"
        return Server(
            self.model, "--profile", *self.paths, *base_flags, "--block-size", "16", *flags, **options
        )

    def generate_expected(self, text, images, name, settings, tokens):
        return self.reference.generate(
            self.reference.build_inputs(text, *images), self.profiles[name], settings, tokens
        )

    def request_choice(self, server, text, images, name, settings, tokens, **fields):
        steering = settings | {"profile": name, "trace": True} if settings else False
        return server.get_choice(
            build_user_messages(text, *images),
            steering=steering,
            max_tokens=tokens,
            ignore_eos=True,
            **fields,
        )

    def check(self, server, *case, **fields):
        assert_matches(choice := self.request_choice(server, *case, **fields), self.generate_expected(*case))
        return choice

    def check_retractions(self, server, count=12):
        """The logprobs of text with retractions match those of transformers on the delivered tokens."""
        cases = [(f"{TEXTS[0]}{'!' * index}", [THUMBNAILS[index % 3]]) for index in range(count)]
        # With greedy decoding, a random model whose embeddings are tied repeats one token.
        settings, fields = {"retract": {"threshold": 0.5}}, {"temperature": 1.0, "seed": 0}
        choices = map_concurrently(
            lambda case: self.request_choice(server, *case, "middle", settings, 40, **fields), cases
        )
        assert sum(choice["steering"]["methods"]["retract"]["retractions"] for choice in choices)
        for (text, images), choice in zip(cases, choices):
            self.check_delivered_logprobs(choice, text, *images)

    def check_delivered_logprobs(self, choice, text, *images):
        """Compare each unconstrained token with transformers. Return the absence probe's log-odds there."""
        inputs = self.reference.build_inputs(text, *images)
        logprobs, log_odds = self.reference.read(inputs, choice["token_ids"], self.profiles["middle"])
        for trace, entry, expected in zip(
            choice["steering"]["trace"], choice["logprobs"]["content"], logprobs, strict=True
        ):
            assert trace["retract"]["active"] or entry["logprob"] == pytest.approx(expected, abs=2e-3)
        return log_odds

    def check_mixed_batch(self, server, count, tokens=(2, 24), seed=0):
        """Send `count` overlapping requests with different settings, and compare each with transformers."""
        rng, cases = random.Random(seed), []
        for index in range(count):
            name = rng.choice(list(self.profiles))
            settings = models.create_random_settings(rng, self.profiles[name]) if index % 6 else {}
            cases.append(
                (
                    rng.choice(TEXTS),
                    rng.sample(THUMBNAILS, rng.choice([0, 1, 1, 2]) * self.reference.has_vision),
                    name,
                    settings,
                    rng.randint(*tokens),
                )
            )

        def request_after_delay(case):
            time.sleep(rng.random() / 20)
            return self.request_choice(server, *case)

        choices = map_concurrently(request_after_delay, cases, count)
        for case, choice in zip(cases, choices):
            assert_matches(choice, self.generate_expected(*case))
        return choices
