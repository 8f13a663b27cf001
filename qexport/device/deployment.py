"""Pushing a bundle to a device and running one prompt there."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qexport.bundle.describe import runner_files, size
from qexport.bundle.stored import StoredBundle
from qexport.data.pictures import checked_pictures
from qexport.data.preamble import Preamble, TemplateOptions, Tools
from qexport.device import binaries, verdicts
from qexport.device.adb import Device
from qexport.device.logs import explain, printable
from qexport.device.prompt import LEFT_OUT, invocation_for, without_prompt
from qexport.device.verdicts import Check
from qexport.errors import GateError, QexportError
from qexport.events import Listener, Notice, ignore, stage
from qexport.files.paths import user_path
from qexport.files.schema import Record
from qexport.host.cache import digest, file_sha256, private_folder
from qexport.host.isolation import new_log
from qexport.host.redaction import without_folders
from qexport.htp.pte import QnnOptions
from qexport.plan.speed import Speed
from qexport.quant_recipes.socs import find_soc, known_soc
from qexport.runners.invocation import ESCAPING_TOKENIZER, EXAMPLE_PROMPT, Invocation

DEVICE_TMP = "/data/local/tmp"
STARTED = "started.txt"
PathLike = str | os.PathLike[str]


class DeviceRun(Record):
    serial: str
    folder: str
    pushed: list[str]
    text: str
    prompt_tokens: int
    generated_tokens: int
    prefill_tokens_per_second: float | None  # None if it took less than the runner's millisecond
    decode_tokens_per_second: float | None
    predicted: Speed | None = None  # the bundle's


@dataclass(frozen=True)
class _Payload:
    """Everything that is settled on the host, before a device is asked."""

    bundle: StoredBundle
    files: dict[str, Path]  # by their names on the device
    call: Invocation
    prompt: str  # all of the user's text in it

    @property
    def folder(self) -> str:
        # Library paths are lists, whose separators no quoting protects.
        name = self.bundle.path.name
        plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")[:100]
        if plain != name:  # the hash keeps apart names that differ only in what was replaced
            plain = f"{plain or 'bundle'}-{digest(os.fsencode(name).hex())[:8]}"
        return f"{DEVICE_TMP}/qexport/{plain}"

    @property
    def run_script(self) -> str:
        steps = (
            f"cd {self.folder}",
            *([f"rm -f {self.call.answer_file}"] if self.call.answer_file else []),
            f"date +%s > {STARTED}",
            f"chmod 755 {self.call.program}",
            f"export LD_LIBRARY_PATH={self.folder} ADSP_LIBRARY_PATH={self.folder}",
            shlex.join([f"./{self.call.program}", *self.call.arguments]),
        )
        return " && ".join(steps)


def deploy(
    bundle: PathLike,
    *,
    runner: PathLike,
    qnn_libs: PathLike,
    serial: str | None = None,
    prompt: str = EXAMPLE_PROMPT,
    image: PathLike | Sequence[PathLike] = (),
    system: str | None = None,
    tools: Tools | None = None,
    template_option: TemplateOptions = (),
    temperature: float = 0.0,
    listener: Listener = ignore,
) -> DeviceRun:
    """Check the device against the bundle, push what it lacks, and return its answer to the prompt."""
    given = Preamble.given(system, tools, template_option)
    payload = _prepare(bundle, runner, qnn_libs, prompt, checked_pictures(image), given, temperature, listener)
    device = Device.choose(serial)
    with stage(listener, "Check the device"):
        _require(_judge_chip(device, payload.bundle), listener)
        missing = _missing_files(device, payload)
        _check_space(device, payload, missing)
    with stage(listener, f"Push {len(missing)} of {len(payload.files)} files") as advance:
        device.shell(f"mkdir -p {payload.folder}")
        for done, name in enumerate(missing):
            advance(done, len(missing))
            device.push(payload.files[name], f"{payload.folder}/{name}")
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in payload.call.prompt_files.items():
                Path(scratch, name).write_bytes(content)
                device.push(Path(scratch, name), f"{payload.folder}/{name}")
    with stage(listener, "Run"):
        return _run(device, payload, missing)


def deploy_commands(
    bundle: PathLike,
    *,
    runner: PathLike | None = None,
    qnn_libs: PathLike | None = None,
    serial: str | None = None,
    prompt: str = EXAMPLE_PROMPT,
    image: PathLike | Sequence[PathLike] = (),
    system: str | None = None,
    tools: Tools | None = None,
    template_option: TemplateOptions = (),
    temperature: float = 0.0,
    listener: Listener = ignore,
) -> list[str]:
    """Shell commands that push everything and run it. No device is asked; the prompt's files stay in the cache.

    Without `runner` or `qnn_libs`, the commands take those files from the current folder.
    """
    given = Preamble.given(system, tools, template_option)
    payload = _prepare(bundle, runner, qnn_libs, prompt, checked_pictures(image), given, temperature, listener)
    stored = {name: _stored(content) for name, content in payload.call.prompt_files.items()}
    calls = [
        ["shell", f"mkdir -p {payload.folder}"],
        *(["push", str(file), f"{payload.folder}/{name}"] for name, file in (payload.files | stored).items()),
        ["shell", payload.run_script],
    ]
    if answer := payload.call.answer_file:
        calls.append(["shell", f"cat {payload.folder}/{answer}"])
    return [shlex.join(["adb", *(["-s", serial] if serial else []), *call]) for call in calls]


def _prepare(
    path: PathLike,
    runner: PathLike | None,
    qnn_libs: PathLike | None,
    prompt: str,
    pictures: list[Path],
    given: Preamble,
    temperature: float,
    listener: Listener,
) -> _Payload:
    bundle = StoredBundle.open(user_path(path))
    manifest, folder, preamble = bundle.manifest, user_path(qnn_libs or "."), given.over(bundle.preamble)
    programs = {name: Path(name) for name in (manifest.settings.runner.program, binaries.BACKEND)}
    libraries = {name: Path(name) for name in binaries.library_names(manifest.settings.htp)}
    if runner is not None:
        programs = binaries.find_runner(user_path(runner), manifest.settings.runner, folder)
    if qnn_libs is not None:
        libraries = binaries.find_libraries(folder, manifest.settings.htp)
        _require(binaries.judge_libraries(libraries, manifest.versions["qnn"]), listener)
    files = {name: bundle.path / name for name in runner_files(manifest)} | programs | libraries
    call = invocation_for(bundle, prompt, preamble, temperature, pictures)
    if call.tokenizer:
        files[ESCAPING_TOKENIZER] = _stored(call.tokenizer)
    private = prompt, preamble.system, json.dumps(preamble.tools) if preamble.tools else None
    return _Payload(bundle, files, call, "\n".join(filter(None, private)))


def _stored(content: bytes) -> Path:
    """A file in the cache, which is still there when a dry run's commands are run."""
    file = private_folder("prompts") / f"{digest(content.hex())}.bin"
    file.write_bytes(content)
    return file


def _require(check: Check, listener: Listener) -> None:
    if check.status == "failed":
        raise GateError(f"{check.detail} {check.fix}")
    if check.status == "warning":
        listener(Notice(f"{check.detail} {check.fix}"))


def _judge_chip(device: Device, bundle: StoredBundle) -> Check:
    model, maker = (device.shell(f"getprop ro.soc.{key}").strip() for key in ("model", "manufacturer"))
    own = find_soc(bundle.manifest.settings.soc)
    if soc := known_soc(model):
        file = QnnOptions(own.name, own.htp, own.vtcm_mb, bundle.manifest.settings.weight_sharing)
        return verdicts.judge_soc(file, soc)
    if maker.lower() not in ("", "unknown", "qti", "qualcomm"):
        return verdicts.failed("SoC", f"The device's chip is {model!r} by {maker!r}.", f"Use one with {own.name}.")
    # Android names the chip from version 12 on, and the table may lack a variant.
    detail = f"The device names its chip {model!r}, which qexport does not know."
    return verdicts.doubtful("SoC", detail, f"Make sure that it is a {own.name}.")


def _on_files(device: Device, payload: _Payload, command: str, names: list[str]) -> str:
    """A command's output for those of the files that exist."""
    paths = shlex.join(f"./{name}" for name in names)
    return device.attempt(f"cd {payload.folder} 2>/dev/null && {command} {paths} 2>/dev/null")[1]


def _missing_files(device: Device, payload: _Payload) -> list[str]:
    """By checksum, since a push that was cut off or another export leaves a file of the same name."""
    listing = _on_files(device, payload, "sha256sum", list(payload.files))
    there = {name: checksum for checksum, name in re.findall(r"^(\w{64}) +\./(.+)$", listing, re.MULTILINE)}
    return [name for name, file in payload.files.items() if name not in there or there[name] != file_sha256(file)]


def _check_space(device: Device, payload: _Payload, missing: list[str]) -> None:
    if not missing:
        return
    report = device.shell(f"df -Pk {DEVICE_TMP}")
    available = re.search(r"(\d+) +\d+% ", report)
    if available is None:
        raise QexportError(f"The free space of {device.serial} cannot be read from `df`: {report.strip()!r}")
    replaced = sum(map(int, _on_files(device, payload, "stat -c %s", missing).split()))
    needed, free = sum(payload.files[name].stat().st_size for name in missing) - replaced, 1024 * int(available[1])
    if needed > free:
        raise GateError(
            f"The device has {size(free)} free, and the files need {size(needed)}. "
            f"Free some space; earlier bundles are in {DEVICE_TMP}/qexport.",
            figures={"free_bytes": free, "needed_bytes": needed},
        )


def _run(device: Device, payload: _Payload, pushed: list[str]) -> DeviceRun:
    status, log = device.attempt(payload.run_script)
    # The runner exits with 0 after a failed load. Its statistics are the only sign that it generated.
    report = re.search(r"(?s:.*)PyTorchObserver (\{.*\})", log)
    if status or report is None:
        raise _failure(device, payload, status, log)
    answer = payload.call.answer_file
    text = payload.call.answer_in(device.shell(f"cat {payload.folder}/{answer}") if answer else log)
    try:
        stats = json.loads(report[1])
        prompt, generated, first = stats["prompt_tokens"], stats["generated_tokens"], stats["prompt_eval_end_ms"]
        prefill, decode = (
            _rate(prompt, stats["inference_start_ms"], first),
            _rate(generated, first, stats["inference_end_ms"]),
        )
    except (ValueError, KeyError) as error:
        raise _failure(device, payload, status, log) from error
    return DeviceRun(
        serial=device.serial,
        folder=payload.folder,
        pushed=pushed,
        text=text,
        prompt_tokens=prompt,
        generated_tokens=generated,
        prefill_tokens_per_second=prefill,
        decode_tokens_per_second=decode,
        predicted=payload.bundle.manifest.speed,
    )


def _rate(tokens: int, start_ms: int, end_ms: int) -> float | None:
    return 1000 * tokens / (end_ms - start_ms) if end_ms > start_ms else None


def _failure(device: Device, payload: _Payload, status: int, output: str) -> QexportError:
    # An Android build of ExecuTorch writes its errors to logcat. Those of earlier runs would mislead.
    logcat = device.attempt(f'logcat -d -T "$(cat {payload.folder}/{STARTED}).000" | grep ExecuTorch')[1]
    explanation = explain(f"{output}\n{logcat}")
    if not payload.call.answer_file:  # the echo is followed by the answer, which tells as much
        before, echo, _ = output.partition(payload.call.echo)
        output = before + (echo and LEFT_OUT)
    # Logs get passed on. The prompt goes first, since a path in it would no longer match once it is cut.
    log = without_folders(without_prompt(f"{output}\n{logcat}", payload.prompt))
    message = f"The runner gave no answer (exit code {status}).\n\n{explanation}"
    if not explanation.causes:
        ending = "\n".join(printable(line)[:200] for line in log.strip().splitlines()[-8:])
        message += (
            f" A runner of another release misreads the file without saying so: "
            f"check yours with `qexport inspect --runtime`.\n\nThe log ends with:\n{ending}"
        )
    error = QexportError(message)
    error.log = new_log("deploy")
    error.log.write_text(log, encoding="utf-8")
    return error
