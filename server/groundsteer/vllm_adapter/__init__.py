"""The vLLM patch: worker, model runner, per-slot state and cache keys."""
