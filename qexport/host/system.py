"""What differs between Linux and the systems on which only the first half runs."""

import os
import sys

# Windows cannot fork, and macOS's own libraries start threads that make a fork unsafe. Off Linux the worker runs its
# stages itself, one after another, and leaves the memory to the system.
IS_LINUX = sys.platform == "linux"
IS_WINDOWS = os.name == "nt"
