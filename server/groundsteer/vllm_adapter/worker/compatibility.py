"""Rejects, at start-up, the vLLM features under which steering would not be exact."""

from typing import TYPE_CHECKING

from torch import nn

from calibration_artifacts.errors import UserError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def check_config(config: "VllmConfig") -> None:
    """Raise UserError, naming the feature, if `config` enables one that steering does not support."""
    parallel, speculative = config.parallel_config, config.speculative_config
    row_order_reason = "it moves or splits a batch's rows between layers"
    unsupported_features = {
        "Microbatching (--enable-dbo, --ubatch-size)": (parallel.use_ubatching, row_order_reason),
        "Sequence parallelism (--enable-expert-parallel with tensor and data parallelism)": (
            parallel.use_sequence_parallel_moe,
            row_order_reason,
        ),
        "--prefill-context-parallel-size": (parallel.prefill_context_parallel_size > 1, row_order_reason),
        "--kv-sharing-fast-prefill": (config.cache_config.kv_sharing_fast_prefill, row_order_reason),
        "--enable-batch-sharded-sampling": (parallel.enable_batch_sharded_sampling, "it bypasses MGAP"),
        "Adaptive verification of draft tokens": (
            getattr(speculative, "enable_adaptive_verification", False),
            "the host cannot match gate values to tokens",
        ),
        "--kv-transfer-config": (
            config.kv_transfer_config is not None,
            "a connector may share cached blocks between requests with different settings",
        ),
        "--enable-return-routed-experts": (
            config.aux_output_config.enable_return_routed_experts,
            "gate values are returned in the same `routed_experts` field",
        ),
        "A pooling, encoder-decoder or diffusion model": (
            config.model_config.runner_type != "generate"
            or config.model_config.is_encoder_decoder
            or config.model_config.is_diffusion,
            "steering needs an autoregressive decoder-only model",
        ),
    }
    for feature, (is_enabled, reason) in unsupported_features.items():
        if is_enabled:
            raise UserError(f"{feature} cannot be used with steering: {reason}. Start without it.")


def is_local_layer(layer: nn.Module) -> bool:
    """Return False for a layer that belongs to another pipeline stage."""
    from vllm.model_executor.models.utils import PPMissingLayer

    return not isinstance(layer, PPMissingLayer)
