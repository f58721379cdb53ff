"""English text analysis, shared by serving, calibration and evaluation."""
