"""The worker process: the model runner, the layer hooks and the LM head."""
