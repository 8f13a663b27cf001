"""Checkpoints: where they are, what they hold, and the static decoder built from their layers."""
