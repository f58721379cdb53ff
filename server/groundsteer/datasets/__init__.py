"""Readers for images, labels and prompts, and the questions that are generated from labelled images."""
