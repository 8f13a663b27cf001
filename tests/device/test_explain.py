import io
import json
import sys
import time

import pytest

from qexport.device import explain
from qexport.device.logs import MAX_LOG_BYTES, signatures

from support.inprocess import run

NOISE = [
    "12-01 10:00:00.101  5000  5005 I ActivityManager: Start proc 1008:com.example/u0a18 for service",
    "12-01 10:00:00.102  1002  1002 E CameraService: error 50001 while closing [/stream]",
    "12-01 10:00:00.103   812   812 W wifi: Error Code 180, retry in 5000 ms",
] * 50
NO_PD = "Failed to find available PD for contextId {} on deviceId 0 coreId 0with context size estimate {}"
AFTER_MEMORY = (
    "\ncreateUnsignedPD unsigned PD or DSPRPC_GET_DSP_INFO not supported by HTP"
    "\nError in verify skel version\nFailed to load skel, error: 1002"
)
AFTER_OPEN = (
    "\nFailed to retrieve skel build id: err: 1008\nError in verify skel version"
    "\nFailed to load skel, error: 4000\nTransport layer setup failed: 14001"
)
NO_SESSION = "DspTransport.openSession qnn_open failed, {}, prio 100"
TOO_LARGE = "graph_prepare.cc:838::ERROR:error during serialize: memory usage too large"
FAULTS = [
    ("context-too-large", NO_PD.format(1, 4025634048) + AFTER_MEMORY),
    ("context-too-large", NO_PD.format(1, 2107622144)),
    ("context-too-large", NO_PD.format(2, 3952345600)),
    ("total-too-large", NO_PD.format(37, 486802688) + "\nFailed to map weights buffer to device" + AFTER_MEMORY),
    ("total-too-large", NO_PD.format(5, 1324262400)),
    ("dsp-memory", NO_PD.format(1, 486802688)),
    ("dsp-memory", "fastrpc memory map for fd: 25 with length: 467664896 failed with error: 0x1" + AFTER_MEMORY),
    ("dsp-memory", "Failed to map weights buffer to device!"),
    ("graph-too-large", "graph requires estimated allocation of 2315388 KB, limit is 2097152 KB"),
    ("less-vtcm", "Request feature vtcm size with value 8388608 unsupported\nFailed with error 5005"),
    ("unknown-chip-variant", "No Snapdragon SOC detected"),
    ("unknown-chip-variant", "No Snapdragon SOC detected" + AFTER_OPEN),
    ("skel-not-loaded", "Failed to load skel, error: 4000\nTransport layer setup failed: 14001"),
    ("missing-library", 'dlopen failed: library "libQnnHtpV75Stub.so" not found' + AFTER_OPEN),
    ("skel-not-found", NO_SESSION.format("0x80000406") + AFTER_OPEN),
    ("skel-not-found", "qnn_open failed, 0x80000406\nFailed to retrieve skel build id"),
    ("skel-path", NO_SESSION.format("0x80000600") + AFTER_OPEN),
    ("skel-path", "qnn_open=0x80000600\nFailed to create device, error 14001"),
    ("skel-not-opened", NO_SESSION.format("0x80000416") + AFTER_OPEN),
    ("android-without-qnn", "Invalid model type category: 4. Valid values are: 1 or 2\nError Code 18"),
    ("other-htp", "QnnDsp <E> Unsupported HTP arch 73 from device custom config\nFailed with error 1008"),
    ("too-large-to-serialize", "Can't get graph binary to be saved to cache. Error 5007"),
    ("too-large-to-serialize", TOO_LARGE),
    ("graph-too-large", f"graph requires estimated allocation of 2741569 KB, limit is 2097152 KB\n{TOO_LARGE}"),
    ("wrong-input-shape", "Attempted to change the tensor rank which is immutable: old=3, new=4\nError code: 0x12"),
    ("wrong-input-shape", "Attempted to resize a static tensor. Expected shape (1, 1), but received (1, 9)."),
    ("older-qnn-runtime", "Unknown QNN BinaryInfo version 3."),
    ("older-qnn-runtime", "Qnn API version 2.14.0 is mismatched. The minimum supported version is 2.21.0."),
    ("older-qnn-runtime", "Failed to interpret QNN context binary. Error code 30010."),
    ("prompt-past-prefill", "The sequence length exceeds the maximum limit that the prompt processor can handle."),
    ("dsp-restart", "QnnDsp <E> SSR Detected - You must restart the context"),
    ("dma-failure", "Dma execution failed on the skel side. result = 1100 transport error = 0"),
    ("skel-version", "QnnDsp <E> Failed to retrieve skel build id: err: 10010"),
    ("skel-version", "QnnDsp <E> Error in verify skel version"),
    ("wrong-qnn-libraries", "QnnDsp <E> Stub lib id mismatch: expected (v2.37), detected (v2.20)" + AFTER_OPEN),
    ("skel-version", "QnnDsp <E> Failed to load skel, error: 1008"),
    ("newer-htp", "QnnDsp <E> Request feature arch with value 79 unsupported\nFailed with error 5005"),
    ("older-qnn-runtime", "<E> Using newer context binary on old SDK\nCan't create context from binary. Error 5000."),
    ("older-qnn-runtime", "Can't create context from binary. Error 5000."),
    ("no-decode-method", "No method named 'kv_forward' in program"),
    ("no-prefill-method", "No method named 'prefill_forward' in program\nError Code 18"),
    ("generic-runner", "No method named 'forward' in program"),
    ("no-unsigned-session", "createUnsignedPD unsigned PD or DSPRPC_GET_DSP_INFO not supported by HTP"),
    ("no-unsigned-session", "QnnDsp <E> Failed to load skel, error: 1002"),
    ("dsp-memory", "Failed to find available PD for contextId 3\nFailed to load skel, error: 1002"),
    ("skel-not-found", "DspTransport.openSession qnn_open failed, 0x80000406"),
    ("wide-cache-on-old-htp", "<E> [4294967295] has incorrect Value 69, expected >= 73."),
    ("android-error-18", "Model could not load (Error Code: 18)"),
    ("android-error-18", "Error Code 18"),
    ("missing-library", 'CANNOT LINK EXECUTABLE: library "libqnn_executorch_backend.so" not found'),
    ("no-qnn-backend", "Backend QnnBackend is not registered."),
    ("prompt-too-long", "sequence length exceeded - please increase the seq_len value"),
    ("bad-tokenizer", "Failed to load tokenizer with tokenizer.bin"),
    ("shared-weights-on-emulator", "Shared weights buffer isn't supported on this platform"),
]
HARMLESS = {
    "context-header": "QnnContextCustomProtocol expected magic number: 0x5678abcd but get: 0x2000000",
    "regex-fallback": "Error parsing '\\s+(?!\\S)': invalid perl operator: (?!\nCreating PCRE2 regex",
    "graph-option-66": "<E> unexpected GraphHtpSettings option 66",
}


def buried(*texts, end="\n"):
    lines = [f"12-01 10:00:01.000  77  77 E ExecuTorch: {line}" for text in texts for line in text.split("\n")]
    return end.join([*NOISE, *lines, *NOISE])


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), FAULTS)
def test_finds_the_cause_among_other_lines(name, text, end):
    found = explain(buried(text, *HARMLESS.values(), end=end))
    (cause,) = found.causes
    assert (cause.id, cause.line_number) == (name, len(NOISE) + 1)
    assert cause.line.endswith(text.partition("\n")[0]) and cause.cure
    assert [item.id for item in found.harmless] == list(HARMLESS)


def test_every_signature_has_a_case():
    assert set(signatures()) == {name for name, _ in FAULTS} | set(HARMLESS) | {"tokenizer-not-json"}
    assert {name for pattern in signatures().values() for name in pattern.effect_of} < set(signatures())


def test_error_4000_blames_a_missing_library_before_the_chip():
    (found,) = explain("Failed to load skel, error: 4000").causes
    assert found.cause.index("library is missing") < found.cause.index("variant of the chip")


def test_a_json_error_is_harmless_only_if_the_tokenizer_loads():
    line = "Error parsing json file: [json.exception.parse_error.101] parse error at line 1, column 1"
    assert [item.id for item in explain(line).harmless] == ["tokenizer-not-json"]
    assert not explain(f"{line}\nFailed to load tokenizer with tokenizer.json").harmless


@pytest.mark.parametrize("log", ["", buried(), buried(*HARMLESS.values())], ids=["empty", "noise", "harmless"])
def test_an_unknown_log_is_called_unknown(log):
    assert not explain(log).causes
    assert "unknown" in str(explain(log))


def test_a_regex_error_without_the_fallback_is_not_called_harmless():
    assert not explain("invalid perl operator: (?!").harmless


@pytest.mark.parametrize(
    ("encoding", "tail"), [("utf-8", b"\xff\x00"), ("utf-8-sig", b""), ("utf-16", b""), ("utf-16-le", b"")]
)
def test_reads_files_as_people_save_them(tmp_path, capsys, encoding, tail):
    log = tmp_path / "my [log].txt"
    log.write_bytes("[/red] \x1b[31mError in verify skel version\x07\r\n".encode(encoding) + tail)
    result = run(capsys, "explain", log)
    assert result.code == 0
    assert "ADSP_LIBRARY_PATH" in result.out and "line 1: [/red] Error in verify skel version\n" in result.out


def test_reads_standard_input(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(buried("Error Code 18").encode())))
    assert json.loads(run(capsys, "explain", "--json").out)["causes"][0]["id"] == "android-error-18"


def test_a_missing_log(tmp_path, capsys):
    result = run(capsys, "explain", tmp_path / "none.log")
    assert result.code == 2 and "none.log: No such file" in result.words


def test_a_log_over_the_limit_is_refused_quickly(tmp_path, capsys):
    log = tmp_path / "huge.log"
    with log.open("wb") as file:
        file.truncate(100 * MAX_LOG_BYTES)  # sparse
    began = time.monotonic()
    result = run(capsys, "explain", log)
    assert time.monotonic() - began < 5
    assert result.code == 2 and "limit of 64 MiB" in result.words
