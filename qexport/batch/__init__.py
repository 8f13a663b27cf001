"""Many exports: for several chips, or from a batch file, on this machine or on a Ray cluster."""
