"""Work for `run_in_worker` that imports nothing heavy."""

import json
import os
import subprocess

from qexport.errors import InputError
from qexport.host.isolation import Request


def refuse(file, listener):
    os.write(2, f"[ERROR] [Qnn] cannot open {file}\n".encode())
    try:
        int(json.loads(file.read_text())["text"])
    except ValueError as error:
        raise InputError(f"{file} has no number.") from error


def ask_twice(listener):
    return [listener(Request()), listener("no request"), listener(Request())]


def print_and_read(listener):
    os.write(1, b"from a native library\n")
    return os.read(0, 1)


def start_a_child_and_wait(listener):
    child = subprocess.Popen(["sleep", "600"])
    listener([os.getpid(), child.pid])
    child.wait()
