"""Statistics and defect detection, shared by calibration and evaluation."""
