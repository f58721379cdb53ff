"""The API process: request admission, steering settings, the engine client and steering reports."""
