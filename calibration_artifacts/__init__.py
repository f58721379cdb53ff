"""The profile format, fitting routines, vector importers and shipped profiles. Does not import vLLM."""
