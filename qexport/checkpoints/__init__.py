"""Where a checkpoint is, what it says of itself, and loading it into transformers."""
