"""Generic and lookahead bundles, from the export to the device's command."""

import json

import pytest

import qexport
from qexport import device

from support.inprocess import run

pytestmark = pytest.mark.slow
PROMPT = "the river"
LLAMA_MAIN = """#!/bin/sh
printf '%s\\n' "$@" > arguments
cat prompt.txt; echo 'An answer<|im_end|>'
echo 'PyTorchObserver {"prompt_tokens":9,"generated_tokens":3,' \\
    '"inference_start_ms":0,"prompt_eval_end_ms":90,"inference_end_ms":120}'
"""


def test_a_generic_bundle_from_a_batch(checkpoint, tiny_options, phone, tmp_path):
    job = tiny_options | {"model": str(checkpoint), "soc": "SM8550", "layout": "Generic", "out": "generic"}
    (tmp_path / "jobs.json").write_text(json.dumps({"jobs": [job]}))
    assert not qexport.export_batch(tmp_path / "jobs.json", tmp_path / "bundles").failed
    bundle = qexport.Bundle.open(tmp_path / "bundles/generic")
    assert [run.file for run in bundle.verify().runs] == ["model.pte", "twin"]
    assert bundle.generate(PROMPT, backend="emulator", max_tokens=4) == bundle.generate(PROMPT, max_tokens=4)
    assert json.loads((bundle.path / "app/qexport.json").read_bytes())["model_type"] == 1

    found = device.inspect(bundle.path, soc="SM8550", runtime="1.4")
    assert found.runs and (found.layout.program, found.layout.context) == ("llama_main", 64)

    phone.runner.write_text(LLAMA_MAIN)
    answer = device.deploy(bundle.path, runner=phone.runner, qnn_libs=phone.sdk, prompt=PROMPT)
    assert (answer.text, answer.decode_tokens_per_second) == ("An answer", 100)
    assert phone.files["prompt.txt"].read_text().endswith(f"{PROMPT}<|im_end|>\n<|im_start|>assistant\n")
    assert not {"--eval_mode", "--shared_buffer"} & set(phone.files["arguments"].read_text().split())


def test_a_lookahead_bundle(checkpoint, tiny_options, phone, tmp_path, capsys):
    bundle = qexport.export(checkpoint, "SA8255", mode="lookahead", out=tmp_path / "bundle", **tiny_options)
    manifest, shape = bundle.manifest, bundle.manifest.settings.lookahead
    assert "tokens in a tree" in manifest.verification.summary
    assert manifest.speed.source == "simulation"
    assert manifest.speed.decode_tokens_per_second > 1e6 / manifest.compilation.simulated["kv_forward"].microseconds
    assert bundle.generate(PROMPT, max_tokens=12) == bundle.generate(PROMPT, max_tokens=12, backend="emulator")
    assert "this is a lookahead file" in device.inspect(bundle.path).layout.android_obstacle

    phone.set_chip("SA8255", "QTI")
    result = run(capsys, "deploy", bundle.path, "--runner", phone.runner, "--qnn-libs", phone.sdk)
    assert f"60.0 tokens/s; predicted: {manifest.speed.decode_tokens_per_second:,.0f} tokens/s" in result.words
    flags = f"--eval_mode 2 --window {shape.window} --ngram {shape.ngram} --gcap {shape.guesses}"
    assert flags in " ".join(phone.files["arguments"].read_text().split())
