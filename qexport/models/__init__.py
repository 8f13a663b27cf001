"""Transformers' decoder, cut into static sections."""
