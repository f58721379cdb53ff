"""Fits a profile from images. Start at `pipeline.py`, which lists the steps and their modules."""
