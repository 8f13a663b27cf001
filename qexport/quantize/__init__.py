"""Calibration text, weight rounding and activation ranges."""
