"""A model's tokenizer as transformers runs it, and its form for the runtime's library."""
