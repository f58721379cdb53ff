"""Steering ops on tensors: Triton kernels, PyTorch reference implementations, and custom ops over both."""
