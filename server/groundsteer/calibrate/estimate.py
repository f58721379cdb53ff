"""Estimates a calibration's memory and duration before most of its generation."""

from time import monotonic

from groundsteer.calibrate.collector import Collector, split_into_batches
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

BFLOAT16_BYTES = 2
# Fitting copies the hidden states into tables, folds and standardized features.
HIDDEN_STATE_COPIES = 4
# The whole run's duration divided by the first stage's, measured with SmolVLM on a CPU.
TOTAL_TO_FIRST_STAGE_RATIO = 6


def _count_images(requests: list[GenerationRequest]) -> int:
    return len({request.image_path for request in requests})


def print_estimate(collector: Collector, stages: list[list[GenerationRequest]]) -> None:
    """Print both estimates. The timed batch is the first of `stages[0]`, which the cache then reuses."""
    requests = [request for stage in stages for request in stage]
    num_tokens = sum(request.prompt.max_tokens for request in requests)
    # One hidden state for each recorded layer, and one after the final norm.
    values_per_token = (len(collector.recorded_layers) + 1) * collector.engine.model_info.hidden_size
    gigabytes = num_tokens * values_per_token * BFLOAT16_BYTES * HIDDEN_STATE_COPIES / 1e9
    print(
        f"Estimate: {len(requests):,} training completions, and up to {gigabytes:.1f} GB of memory "
        "in addition to the model."
    )
    first_batch = split_into_batches(stages[0])[0]
    start_time = monotonic()
    collector.generate_plain("Timing the first batch", first_batch)
    first_stage_seconds = (monotonic() - start_time) * _count_images(stages[0]) / _count_images(first_batch)
    minutes = max(1, round(first_stage_seconds / 60 * TOTAL_TO_FIRST_STAGE_RATIO))
    print(f"Estimate: about {minutes} min in total (an underestimate if this run resumes).", flush=True)
