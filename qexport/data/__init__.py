"""Text and conversations: reading them, and making calibration and evaluation sets of them."""
