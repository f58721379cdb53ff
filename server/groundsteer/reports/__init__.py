"""Terminal and HTML output, shared by evaluation, calibration and the profile commands."""
