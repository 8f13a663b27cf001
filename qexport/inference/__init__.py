"""Running a model on the host as the device's runner does."""
