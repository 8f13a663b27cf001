"""The first half: from a checkpoint to integers and encodings."""
