"""The checks: against float, on the emulator, and of quality."""
