"""Paths, text and YAML files as users write them."""
