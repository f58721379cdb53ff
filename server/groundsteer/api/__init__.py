"""The HTTP layer added to vLLM's FastAPI app: routes, request resolution, reports and metrics."""
