"""The quantized model: its format, and its simulation on the host."""
