"""Every vLLM internal that groundsteer overrides, replaces or reads. This module imports no vLLM.

To upgrade vLLM, change its pin and run `pytest tests/vllm_adapter/test_patch_points.py`, which lists the
entries whose source has changed. Review those, then record them with `python -m tests.patch_points`.
"""

from typing import NamedTuple


class PatchPoint(NamedTuple):
    """Names of one vLLM module or class that one groundsteer module depends on."""

    owner: str  # the qualified name of the vLLM module or class that defines `names`
    names: tuple[str, ...]
    used_by: str  # a path relative to the `groundsteer` package
    reason: str


_SLOW_INTERPRETER = "Runs in NumPy or PyTorch, because Triton's interpreter is too slow for every step."

PATCH_POINTS = (
    # Workers
    PatchPoint(
        "vllm.v1.worker.gpu_worker.Worker",
        ("_make_model_runner",),
        "vllm_adapter/worker/gpu_worker.py",
        "Builds the steering model runner.",
    ),
    PatchPoint(
        "vllm.v1.worker.cpu_worker.CPUWorker",
        ("init_device",),
        "vllm_adapter/worker/cpu_worker.py",
        "CPUWorker has no runner factory, so the runner's class is reassigned.",
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.model_runner.GPUModelRunner",
        (
            "load_model",
            "on_target_weights_replaced",
            "add_requests",
            "update_requests",
            "prepare_inputs",
            "execute_model",
            "sample",
            "sample_tokens",
            "postprocess_sampled",
            "_dummy_run",
        ),
        "vllm_adapter/worker/model_runner.py",
        "Installs the steering ops, writes the token state, and returns the gate values.",
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.model_states.interface.ModelState",
        ("compute_sample_logits",),
        "vllm_adapter/worker/model_runner.py",
        "Steers the logits.",
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.model_runner.GPUModelRunner",
        ("prepare_inputs",),
        "vllm_adapter/worker/recorder.py",
        "Selects the tokens whose hidden states calibration records.",
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.model_states.interface.ModelState",
        ("compute_sample_logits",),
        "vllm_adapter/worker/recorder.py",
        "Records the input and output of the LM head for calibration.",
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.mm.encoder_runner.EncoderRunner",
        ("prepare_mm_inputs", "execute_mm_encoder"),
        "vllm_adapter/worker/recorder.py",
        "Caches encoder outputs on disk, so that calibration on a CPU encodes each image once.",
    ),
    PatchPoint(
        "vllm.compilation.decorators",
        ("do_not_compile",),
        "vllm_adapter/worker/layout_detection.py",
        "Runs one eager forward pass before the model is compiled.",
    ),
    PatchPoint(
        "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU",
        ("add_lora_logits",),
        "vllm_adapter/worker/lm_head.py",
        "Evaluates the LM head without LoRA adapters.",
    ),
    # Scheduler
    PatchPoint(
        "vllm.v1.core.sched.scheduler.Scheduler",
        (
            "add_request",
            "finish_requests",
            "update_from_output",
            "_update_request_with_output",
            "_update_after_schedule",
            "_preempt_request",
            "_refresh_queued_workload",
            "_num_preempted_reqs",
            "max_model_len",
        ),
        "vllm_adapter/scheduler/scheduler.py",
        "Attaches gate values, buffers tokens, rolls requests back, and runs the last context position.",
    ),
    PatchPoint(
        "vllm.v1.request.Request",
        ("_block_hasher", "_output_token_ids", "_all_token_ids"),
        "vllm_adapter/scheduler/scheduler.py",
        "Salts block hashes, and truncates the output on a rollback.",
    ),
    PatchPoint(
        "vllm.v1.core.kv_cache_coordinator.KVCacheCoordinator",
        ("cache_blocks", "remove_skipped_blocks"),
        "vllm_adapter/scheduler/rewind.py",
        "Keeps the blocks that a rollback rewrites private, and those that it reads allocated.",
    ),
    PatchPoint(
        "vllm.v1.worker.worker_base.WorkerWrapperBase",
        ("_apply_mm_cache",),
        "vllm_adapter/patches/shm_cache.py",
        "A resumed request must not read an image from shared memory again.",
    ),
    # Front end and offline engine
    PatchPoint(
        "vllm.v1.engine.output_processor.OutputProcessor",
        ("add_request",),
        "vllm_adapter/frontend/engine_client.py",
        "Tracks each choice of a steered request.",
    ),
    PatchPoint(
        "vllm.v1.engine.output_processor.RequestState",
        ("routed_experts_chunks",),
        "vllm_adapter/frontend/engine_client.py",
        "Carries the gate values: it is vLLM's only per-token output array.",
    ),
    PatchPoint(
        "vllm.v1.engine.async_llm.AsyncLLM",
        ("generate",),
        "vllm_adapter/frontend/request_context.py",
        "Attaches the steering settings on every route.",
    ),
    PatchPoint(
        "vllm.v1.engine.core_client.AsyncMPClient",
        ("_call_utility_async",),
        "vllm_adapter/frontend/profile_manager.py",
        "Sends a profile to every data-parallel engine.",
    ),
    PatchPoint(
        "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat",
        ("chat_completion_full_generator", "chat_completion_stream_generator_raw"),
        "vllm_adapter/frontend/serving.py",
        "Adds the steering report to chat completions, by reassigning the handler's class.",
    ),
    PatchPoint(
        "vllm.entrypoints.openai.completion.serving.OpenAIServingCompletion",
        ("create_completion",),
        "vllm_adapter/frontend/serving.py",
        "Adds the steering report to completions, by reassigning the handler's class.",
    ),
    PatchPoint(
        "vllm.entrypoints.openai.responses.serving.OpenAIServingResponses",
        ("responses_full_generator", "responses_stream_generator"),
        "vllm_adapter/frontend/serving.py",
        "Adds the steering report to responses, by reassigning the handler's class.",
    ),
    PatchPoint(
        "vllm.entrypoints.anthropic.serving.AnthropicServingMessages",
        ("messages_full_converter", "message_stream_converter"),
        "vllm_adapter/frontend/serving.py",
        "Adds the steering report to messages, by reassigning the handler's class.",
    ),
    PatchPoint(
        "vllm.entrypoints.openai.chat_completion.batch_serving.OpenAIServingChatBatch",
        ("chat_completion_full_generator_batch",),
        "vllm_adapter/frontend/serving.py",
        "Adds the steering report to batched chat completions, by reassigning the handler's class.",
    ),
    PatchPoint(
        "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat",
        ("render_chat_request",),
        "vllm_adapter/frontend/verify_route.py",
        "Renders the conversation to verify, as the chat route does.",
    ),
    PatchPoint(
        "vllm.entrypoints.serve.engine.serving.BaseServing",
        ("_maybe_get_adapters",),
        "vllm_adapter/frontend/verify_route.py",
        "Finds the LoRA adapter that a request to verify names.",
    ),
    PatchPoint(
        "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat",
        ("_effective_chat_template_kwargs", "_make_parser", "_engine_reasoning_kwargs"),
        "vllm_adapter/frontend/offline_generation.py",
        "Determines whether a prompt of `LLM.chat` ends inside reasoning, as the chat route does.",
    ),
    PatchPoint(
        "vllm.renderers.online_renderer.OnlineRenderer",
        ("preprocess_chat",),
        "vllm_adapter/frontend/offline_generation.py",
        "Renders a conversation of `LLM.chat`, which may hold PIL images, and tools without a parser.",
    ),
    PatchPoint(
        "vllm.entrypoints.launchers.api_server.entry",
        ("build_async_engine_client", "build_and_serve"),
        "vllm_adapter/embedded_server.py",
        "Builds the engine and the app as the server does, without a socket.",
    ),
    PatchPoint(
        "vllm.multimodal.cache.factories",
        ("_get_cache_type",),
        "vllm_adapter/frontend/query_client.py",
        "A query reuses its request's processed images, which the shared-memory cache may have evicted.",
    ),
    PatchPoint(
        "vllm.entrypoints.openai.models.serving.OpenAIServingModels",
        ("show_available_models",),
        "api/aliases.py",
        "Lists the model aliases.",
    ),
    PatchPoint(
        "vllm.v1.engine.detokenizer.BaseIncrementalDetokenizer",
        ("update", "output_text"),
        "vllm_adapter/tokenizer.py",
        "Decodes each token's text without an engine request.",
    ),
    PatchPoint(
        "vllm.entrypoints.common.offline.OfflineInferenceMixin",
        ("_preprocess_chat_one", "_render_and_run_requests"),
        "vllm_adapter/offline_engine.py",
        "Appends token IDs to a rendered chat prompt.",
    ),
    PatchPoint(
        "vllm.multimodal.media.image.ImageMediaIO",
        ("load_bytes", "_convert_image_mode", "_io_config"),
        "vllm_adapter/image_io.py",
        "Downscales large images, decodes HEIC and 16-bit images, and selects the background color.",
    ),
    PatchPoint(
        "vllm.multimodal.media.base.MediaIO",
        ("_validate_encoded_size",),
        "vllm_adapter/image_io.py",
        "Applies vLLM's file size limit in the overridden decoder.",
    ),
    # Fixes and limits that are independent of steering
    PatchPoint(
        "vllm.renderers.registry.RendererRegistry",
        ("renderers",),
        "vllm_adapter/patches/renderers.py",
        "Enumerates the built-in renderers, to register a subclass of each.",
    ),
    PatchPoint(
        "vllm.renderers.base.BaseRenderer",
        ("_tokenize_prompt", "_apply_prompt_char_offset", "_executor"),
        "vllm_adapter/patches/tokenization.py",
        "Tokenizes no more text than fits the context.",
    ),
    PatchPoint(
        "vllm.renderers.hf.HfRenderer",
        ("_apply_chat_template_async",),
        "vllm_adapter/patches/tokenization.py",
        "Applies that limit to prompts with embeddings, which the chat template tokenizes.",
    ),
    PatchPoint(
        "vllm.renderers.hf.HfRenderer",
        ("render_messages_async",),
        "vllm_adapter/patches/conversations.py",
        "Gives a message without content an empty text part.",
    ),
    PatchPoint(
        "vllm.entrypoints.anthropic.serving.AnthropicServingMessages",
        ("to_chat_completion_request",),
        "vllm_adapter/patches/conversations.py",
        "Continues a final assistant message.",
    ),
    PatchPoint(
        "vllm.renderers.base.BaseRenderer",
        ("_process_mm_uuids",),
        "vllm_adapter/patches/media.py",
        "Keys the media caches by content, never by a client's `uuid`.",
    ),
    PatchPoint(
        "vllm.multimodal.media.connector.MediaConnector",
        ("load_from_url_async", "_load_data_url", "_image_io"),
        "vllm_adapter/patches/media.py",
        "Reports fetch errors as 400, accepts line-wrapped base64, and selects the image decoder.",
    ),
    PatchPoint(
        "vllm.connections.HTTPConnection",
        ("get_async_client", "get_sync_client"),
        "vllm_adapter/patches/media.py",
        "Fetches media only from public addresses.",
    ),
    PatchPoint(
        "vllm.renderers.base.BaseRenderer",
        ("render_chat_async",),
        "vllm_adapter/patches/media_budget.py",
        "Bounds the memory of decoded media across requests.",
    ),
    PatchPoint(
        "vllm.v1.engine.core_client.AsyncMPClient",
        ("add_request_async", "reset_mm_cache_async"),
        "vllm_adapter/patches/mm_cache.py",
        "Omits only the processed media that the engine has already received.",
    ),
    PatchPoint(
        "vllm.multimodal.cache.factories",
        ("LruKeyReplicatedSenderCache", "_get_cache_type"),
        "vllm_adapter/patches/mm_cache.py",
        "Keeps processed media in the API process until the engine has received them.",
    ),
    PatchPoint(
        "vllm.sampling_params.SamplingParams",
        ("_validate_structured_outputs",),
        "vllm_adapter/patches/sampling.py",
        "Parses a schema once, on a thread.",
    ),
    PatchPoint(
        "vllm.utils.sparse_utils",
        ("check_torch_archive_size", "safe_to_dense"),
        "vllm_adapter/patches/embeddings.py",
        "Rejects embeddings that are not finite, or that decompress to more bytes than were sent.",
    ),
    PatchPoint(
        "vllm.utils.serial_utils",
        ("numpy2tensor",),
        "vllm_adapter/patches/embeddings.py",
        "Rejects NumPy embeddings that are not finite.",
    ),
    PatchPoint(
        "vllm.entrypoints.serve.exception_handling.utils",
        ("sanitize_message",),
        "vllm_adapter/patches/error_messages.py",
        "Truncates error messages, which vLLM sanitizes in quadratic time.",
    ),
    PatchPoint(
        "vllm.entrypoints.serve.engine.protocol.OpenAIBaseModel",
        ("__log_extra_fields__",),
        "vllm_adapter/patches/streaming.py",
        "Skips, for each streamed chunk, a validator that only requests need.",
    ),
    PatchPoint(
        "vllm.v1.metrics.stats",
        ("RequestStateStats",),
        "vllm_adapter/patches/streaming.py",
        "Copies it field by field, which is faster than the default `copy.copy`.",
    ),
    # CPU adapter
    PatchPoint(
        "vllm.platforms.cpu.CpuPlatform",
        ("check_and_update_config", "update_block_size_for_backend"),
        "vllm_adapter/cpu/platform.py",
        "Reverts the settings that only vLLM's compiled CPU kernels need.",
    ),
    PatchPoint(
        "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackendImpl",
        ("do_kv_cache_update", "forward"),
        "vllm_adapter/cpu/attention.py",
        "Implements paged attention without the compiled CPU kernels.",
    ),
    PatchPoint(
        "vllm._cpu_ops",
        ("cpu_prepack_moe_weight", "cpu_fused_moe", "causal_conv1d_update_cpu_vec"),
        "vllm_adapter/cpu/moe_conv.py",
        "Defines the `torch.ops._C` ops that these call, which the CUDA wheel lacks.",
    ),
    PatchPoint(
        "vllm.model_executor.layers.layernorm.RMSNorm",
        ("forward_native",),
        "vllm_adapter/cpu/layers.py",
        "Reimplemented as one Numba kernel, in an out-of-tree custom op.",
    ),
    PatchPoint(
        "vllm.model_executor.layers.rotary_embedding.base.RotaryEmbedding",
        ("forward_native",),
        "vllm_adapter/cpu/layers.py",
        "Reimplemented as one Numba kernel, in an out-of-tree custom op.",
    ),
    PatchPoint(
        "vllm.model_executor.models.idefics3.Idefics3Model",
        ("vision_model",),
        "vllm_adapter/cpu/encoder.py",
        "The registered model classes rebuild this submodule with the same arguments.",
    ),
    PatchPoint(
        "vllm.model_executor.models.idefics2_vision_model.Idefics2VisionTransformer",
        ("forward",),
        "vllm_adapter/cpu/encoder.py",
        "Encodes one tile at a time.",
    ),
    PatchPoint(
        "vllm.model_executor.layers.utils",
        ("dispatch_cpu_unquantized_gemm",),
        "vllm_adapter/cpu/overrides.py",
        "Prepacks linear weights for FBGEMM or oneDNN.",
    ),
    PatchPoint(
        "vllm.v1.attention.ops.vit_attn_wrappers",
        ("apply_sdpa",),
        "vllm_adapter/cpu/overrides.py",
        "Uses bfloat16 instructions on CPUs without AMX.",
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.block_table.BlockTables",
        ("_slot_mapping_enabled",),
        "vllm_adapter/cpu/input_kernels.py",
        "Skips the KV cache groups that have no slot mapping.",
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.block_table.BlockTables",
        ("gather_block_tables", "compute_slot_mappings"),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.buffer_utils.FusedStagedWriter",
        ("apply",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.buffer_utils",
        ("_apply_write_kernel",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.input_batch",
        (
            "prepare_prefill_inputs",
            "prepare_pos_seq_lens",
            "combine_sampled_and_draft_tokens",
            "get_num_sampled_and_rejected",
            "post_update",
        ),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.mm.rope",
        ("_prepare_rope_positions_kernel",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.sample.gumbel",
        ("apply_temperature", "gumbel_sample"),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.sample.bad_words",
        ("apply_bad_words",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.sample.min_p",
        ("apply_min_p",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.sample.penalties",
        ("apply_penalties", "bincount"),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.sample.logit_bias",
        ("apply_logit_bias",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.sample.logprob",
        ("compute_token_logprobs", "_ranks_kernel"),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.worker.gpu.structured_outputs",
        ("_apply_grammar_bitmask_kernel",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
    PatchPoint(
        "vllm.v1.sample.ops.topk_topp_sampler",
        ("apply_top_k_top_p",),
        "vllm_adapter/cpu/overrides.py",
        _SLOW_INTERPRETER,
    ),
)
