"""Step 1: generates completions with their hidden states, in batches that are cached on disk."""

from collections.abc import Callable
from functools import partial

from tqdm import tqdm

from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Steering
from groundsteer.calibrate.cache import ResultCache, fingerprint_requests
from groundsteer.vllm_adapter.offline_engine import GenerationRequest, OfflineEngine, RecordedCompletion
from steering_kernels import layout

# A batch is one cache entry, so these bound the work that an interruption loses.
MAX_BATCH_REQUESTS = 1024
MAX_BATCH_TOKENS = 32768
# The layers that a probe may read, as fractions of the last layer's index.
LAYER_FRACTIONS = (0.62, 0.72, 0.86)


def split_into_batches(requests: list[GenerationRequest]) -> list[list[GenerationRequest]]:
    """Split in order, counting each request as its `max_tokens`."""
    batches: list[list[GenerationRequest]] = []
    remaining_tokens = 0
    for request in requests:
        if remaining_tokens < request.prompt.max_tokens or len(batches[-1]) == MAX_BATCH_REQUESTS:
            batches.append([])
            remaining_tokens = MAX_BATCH_TOKENS
        batches[-1].append(request)
        remaining_tokens -= request.prompt.max_tokens
    return batches


class Collector:
    """Runs requests on the engine, with a cache and a progress bar whose label is `stage`."""

    def __init__(self, engine: OfflineEngine) -> None:
        self.engine = engine
        self.cache = ResultCache(engine.work_directory / "states")
        self.synthetic_image_directory = engine.work_directory / "synthetic_images"
        last_layer = engine.model_info.num_layers - 1
        self.recorded_layers = sorted({round(fraction * last_layer) for fraction in LAYER_FRACTIONS})
        self.all_layers = list(range(last_layer + 1))

    def generate_plain(
        self, stage: str, requests: list[GenerationRequest], layers: list[int] | None = None
    ) -> list[RecordedCompletion]:
        """Generate without steering, recording hidden states at `layers` (default: `recorded_layers`)."""
        layers = self.recorded_layers if layers is None else layers
        return self._generate_cached(
            stage, requests, layers, lambda batch: self.engine.record_hidden_states(batch, layers)
        )

    def generate_steered(
        self, stage: str, requests: list[GenerationRequest], profile: Profile, steering: Steering
    ) -> list[RecordedCompletion]:
        """Generate with `steering`. Gate values are recorded, and hidden states are not."""
        settings_key = profile.digest, steering.model_dump_json()
        return self._generate_cached(
            stage, requests, settings_key, lambda batch: self.engine.steer(batch, profile, steering)
        )

    def _generate_cached(
        self,
        stage: str,
        requests: list[GenerationRequest],
        settings_key: object,
        generate: Callable[[list[GenerationRequest]], list[RecordedCompletion]],
    ) -> list[RecordedCompletion]:
        completions: list[RecordedCompletion] = []
        with tqdm(total=len(requests), desc=stage, unit="completion", disable=not requests) as progress:
            for batch in split_into_batches(requests):
                key = fingerprint_requests(batch), settings_key, layout.NUM_GATE_VALUES
                entries = self.cache.get_or_compute(key, partial(_generate_entries, generate, batch))
                completions += [
                    RecordedCompletion(**entry | {"request": request})  # type: ignore[arg-type]
                    for request, entry in zip(batch, entries)
                ]
                progress.update(len(batch))
        return completions


def _generate_entries(
    generate: Callable[[list[GenerationRequest]], list[RecordedCompletion]], batch: list[GenerationRequest]
) -> list[dict[str, object]]:
    # A request contains a Path, which `torch.load(weights_only=True)` rejects.
    return [vars(completion) | {"request": None} for completion in generate(batch)]
