"""Work for `run_in_worker` that imports nothing heavy."""

import json
import os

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
