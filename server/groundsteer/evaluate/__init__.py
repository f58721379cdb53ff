"""Measures the effect of steering on completions, as a client of any OpenAI-compatible endpoint."""
