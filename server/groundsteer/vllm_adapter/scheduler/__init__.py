"""The engine core process: cache isolation, output buffering and rollback."""
