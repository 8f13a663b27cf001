"""One device, through the `adb` program."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qexport.errors import InputError, QexportError

INSTALL = "Install Android's platform tools, and put adb on PATH."
LIST_SECONDS, WORK_SECONDS = 30, 1800
STATUS_MARK = "qexport-status:"
STATE_FIXES = {
    "unauthorized": "Unlock it, and accept the prompt to allow USB debugging.",
    "offline": "Plug it in again, or run `adb reconnect offline`.",
    "no permissions": "Add a udev rule for it, and join the plugdev group.",
}


def _adb(*arguments: str, seconds: int) -> tuple[int, str]:
    program = shutil.which("adb")
    if program is None:
        raise QexportError(f"adb was not found. {INSTALL}")
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
            encoding="utf-8",
            errors="replace",
        )
    except subprocess.TimeoutExpired as error:
        raise QexportError(f"adb gave no answer in {seconds} s. Run `adb kill-server`, and try again.") from error
    return done.returncode, done.stdout


def device_states() -> dict[str, str]:
    """Each attached device's state, by its serial. Only the state "device" is usable."""
    status, output = _adb("devices", seconds=LIST_SECONDS)
    if status:
        raise QexportError(f"`adb devices` failed: {output.strip()}")
    return dict(re.findall(r"^([^\t\n]+)\t(no permissions|\w+)", output, re.MULTILINE))


@dataclass(frozen=True)
class Device:
    serial: str

    @classmethod
    def choose(cls, serial: str | None) -> Self:
        states = device_states()
        serial = serial or os.environ.get("ANDROID_SERIAL")
        if not states:
            raise QexportError(
                "No device is connected. Plug one in, and turn on USB debugging in its developer options."
            )
        if not serial and len(states) > 1:
            raise InputError(f"Several devices are connected: {', '.join(states)}. Choose one with --serial.")
        serial = serial or next(iter(states))
        if serial not in states:
            raise InputError(f"No device has the serial {serial!r}. Choose from: {', '.join(states)}.")
        if (state := states[serial]) != "device":
            fix = STATE_FIXES.get(state, "Wait until Android has started, and try again.")
            raise QexportError(f"The device {serial} cannot be used: adb lists it as {state!r}. {fix}")
        return cls(serial)

    def attempt(self, script: str) -> tuple[int, str]:
        """Run a script in the device's shell. adb escapes nothing, so the caller quotes every value."""
        # Some versions of adb exit with 0 when the connection drops, so the script reports its own status.
        _, output = _adb("-s", self.serial, "shell", f"({script}) 2>&1; echo {STATUS_MARK}$?", seconds=WORK_SECONDS)
        if found := re.fullmatch(rf"(.*){STATUS_MARK}(\d+)\s*", output, re.DOTALL):
            return int(found[2]), found[1]
        raise self._lost()

    def shell(self, script: str) -> str:
        status, output = self.attempt(script)
        if status:
            raise QexportError(f"`{script}` failed on {self.serial}: {output.strip()}")
        return output

    def push(self, source: Path, destination: str) -> None:
        status, output = _adb("-s", self.serial, "push", str(source), destination, seconds=WORK_SECONDS)
        if status and device_states().get(self.serial) != "device":
            raise self._lost()
        if status:
            raise QexportError(f"adb could not push {source}: {output.strip()[-300:]}")

    def _lost(self) -> QexportError:
        return QexportError(
            f"The connection to {self.serial} was lost. Check the cable and run the command again: "
            "files that arrived whole are not pushed twice."
        )
