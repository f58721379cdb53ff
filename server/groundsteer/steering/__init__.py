"""Steering logic that does not depend on vLLM: plans, profiles, claims and retraction."""
