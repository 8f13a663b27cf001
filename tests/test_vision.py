"""Models that see, from the plan to the device's command."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

import qexport
from qexport.bundle.manifest import QUANTIZED, QUANTIZED_ENCODER
from qexport.checkpoints.vision import read_vision
from qexport.data.pictures import choose_pictures, read_picture
from qexport.device import deploy_commands, inspect
from qexport.errors import GateError, InputError
from qexport.host import sdk
from qexport.host.cache import Entry
from qexport.htp.token_table import check_token_table
from qexport.models import tower
from qexport.models.picture_rows import PictureRows
from qexport.plan.costs import encoder_microseconds
from qexport.plan.speed import speed_table
from qexport.quantize import picture_stage
from qexport.quantize.checkpoint import open_checkpoint
from qexport.quantized.encodings import QuantizedWeight
from qexport.quantized.model import TABLE, QuantizedModel
from qexport.verify import picture_check
from qexport.verify.encoder_check import check_encoder

from support.checkpoints import edit_json, edit_tensors
from support.tokens import quiet
from support.vision import FAMILIES, ROWS, save_pictures, save_vision_model

pytestmark = pytest.mark.xdist_group("vision")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_vision_model(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture(scope="module")
def options(tiny_options, tmp_path_factory):
    return tiny_options | {"images": save_pictures(tmp_path_factory.mktemp("pictures")), "recipe": "16a8w"}


def test_the_plan_counts_the_encoder_and_says_what_a_text_export_leaves_out(models, options):
    seeing = qexport.plan_export(models["idefics3"], "SM8650", **options)
    text = qexport.plan_export(models["idefics3"], "SM8650", **options | {"images": None})
    assert (seeing.layout, seeing.architecture.vision.rows) == ("multimodal", ROWS)
    assert seeing.estimates.file_bytes > text.estimates.file_bytes + 2 * 4 * 32 * 32
    assert seeing.speed.encoder_seconds > 0 and text.speed.encoder_seconds is None
    assert any("left out. With --images" in note for note in text.notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout": "generic"}, "llama_main takes no pictures"),
        ({"mode": "lookahead"}, "lookahead"),
        ({"attention_sinks": True}, "takes no evictor"),
        ({"runtime": "1.2"}, "1.3 or later"),
        ({"system": "Be brief."}, "system prompt"),
        ({"context": 24, "prefill": 4}, "--context 32"),
        ({"images": "no such folder"}, "not a folder"),
        ({"images": None, "layout": "multimodal"}, "needs an image encoder"),
    ],
)
def test_the_plan_refuses_what_the_runner_cannot_do(changes, message, models, options):
    with pytest.raises(InputError, match=message):
        qexport.plan_export(models["idefics3"], "SM8650", **options | changes)


@pytest.mark.parametrize(
    ("model_type", "message"), [("gemma3", "both directions"), ("qwen3_5", "three axes"), (None, "no image encoder")]
)
def test_another_model_is_told_what_is_missing(model_type, message, checkpoint, options, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": {}}))
    with pytest.raises(InputError, match=message):
        qexport.plan_export(folder, "SM8650", **options)


def with_swapped_channels(patch):
    patch.setattr(
        picture_check, "pixels_of", lambda *given, right=picture_check.pixels_of: right(*given)[:, ::-1].copy()
    )


def with_wrong_normalization(patch):
    def pixels_of(picture, form, right=picture_check.pixels_of):
        return right(picture, form.model_copy(update={"mean": (0.5, 0.5, 0.5)}))

    patch.setattr(picture_check, "pixels_of", pixels_of)


def with_rows_one_position_off(patch):
    patch.setattr(PictureRows, "over", lambda rows, embedded, right=PictureRows.over: right(rows, embedded, 1))


def with_wrong_pixel_shuffle(patch):
    """Neighbours in a row are merged, and not squares."""

    def forward(projector, hidden):
        return (projector.projection(projector.norm(hidden)[:, -4 * ROWS :].reshape(1, ROWS, -1)),)

    patch.setattr(tower.Projector, "forward", forward)


def quantize_encoder(folder, options):
    plan = qexport.plan_export(folder, "SM8650", **options)
    pictures, entry = choose_pictures(options["images"]), Entry("test", "encoder")
    return picture_stage._quantize(plan, open_checkpoint(plan), pictures, entry, quiet)


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize(
    "plant", [with_swapped_channels, with_wrong_normalization, with_rows_one_position_off, with_wrong_pixel_shuffle]
)
def test_a_planted_fault_exits_3(plant, model_type, models, options, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(GateError, match="With a picture") as raised:
        quantize_encoder(models[model_type], options)
    assert raised.value.exit_code == 3


def test_a_checkpoint_without_its_tower_or_its_processor_is_refused(models, options, tmp_path):
    folder = shutil.copytree(models["idefics3"], tmp_path / "model")
    edit_tensors(
        folder / "model.safetensors", lambda tensors: tensors.pop(min(filter(re.compile(".*vision").match, tensors)))
    )
    with pytest.raises(InputError, match="lacks tensors"):
        quantize_encoder(folder, options)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        quantize_encoder(folder, options)


def test_another_normalization_is_another_export(models, options, tmp_path):
    folder = shutil.copytree(models["idefics3"], tmp_path / "model")
    before = qexport.plan_export(folder, "SM8650", **options)
    identity = before.weights_identity()
    edit_json(folder / "preprocessor_config.json", image_mean=[0.5] * 3)
    after = qexport.plan_export(folder, "SM8650", **options)
    assert after.weights_identity() == identity
    assert after.quantization_identity(identity) != before.quantization_identity(identity)


@pytest.fixture(scope="module")
def seeing(models, options, tmp_path_factory, offline_with_common_cache):
    return qexport.export(models["idefics3"], "SM8650", out=tmp_path_factory.mktemp("seeing") / "bundle", **options)


@pytest.mark.slow
def test_all_three_files_answer_as_transformers_does_with_its_processor(seeing, models, options):
    folder, files = models["idefics3"], sorted(options["images"].iterdir())[2:4]
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder, do_image_splitting=False, do_resize=False),
        AutoTokenizer.from_pretrained(folder),
        image_seq_len=ROWS,
    )
    pictures = [read_picture(file, seeing.manifest.pictures.format) for file in files]
    text = "<|im_start|>User:<image>why<image> not<end_of_utterance>\nAssistant:"
    inputs = processor(text=text, images=[pictures], return_tensors="pt", add_special_tokens=False)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    expected = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0].tolist()
    for backend in ("float", "emulator"):
        answer = seeing.answer("<image>why<image> not", image=files, max_tokens=3, backend=backend)
        assert answer.prompt_ids + answer.ids == expected
    assert seeing.answer("<image>why<image> not", image=files[::-1], max_tokens=3).ids != answer.ids
    assert seeing.manifest.pictures.quality.kl < 0.01 and seeing.manifest.verification.encoder.error < 0.05


@pytest.mark.slow
def test_a_chat_keeps_its_picture_and_eval_measures_on_a_folder(seeing, options):
    picture = options["images"] / "0.png"
    transcript = seeing.chat(["why", "not"], image=picture, max_tokens=2)
    assert transcript[1]["content"] == seeing.generate("why", image=picture, max_tokens=2) and len(transcript) == 4
    measured = seeing.evaluate(images=options["images"]).pictures
    assert (measured.pictures, measured.kl < 0.01) == (6, True)


@pytest.mark.slow
def test_the_readme_prepares_a_picture_as_deploy_does(seeing, options, tmp_path, monkeypatch):
    picture = shutil.copy(options["images"] / "0.png", tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (seeing.path / "README.md").read_text(), re.DOTALL)[1], {})
    *pushes, run, _ = map(shlex.split, deploy_commands(seeing.path, prompt="it's $(here)", image=picture))
    pushed = {Path(words[3]).name: Path(words[2]) for words in pushes if words[1] == "push"}
    assert {"model.pte", "encoder.pte", "embedding.pte", "qnn_multimodal_runner"} < pushed.keys()
    assert pushed["pictures.txt"].read_text() == "picture_1.raw"
    assert np.array_equal(np.fromfile(pushed["picture_1.raw"], "<f4"), np.fromfile("photo.raw", "<f4"))
    assert shlex.split(run[2])[-2:] == ["--prompt", "<image>it's $(here)"]
    assert "--decoder_path model.pte" in run[2] and "--decoder_model_version smolvlm" in run[2]


@pytest.mark.slow
def test_a_release_has_the_three_files_and_no_picture_is_in_the_bundle(seeing, options, tmp_path):
    qexport.publish([seeing.path], to=tmp_path / "release")
    index = json.loads((tmp_path / "release" / "index.json").read_text())
    assert {"model.pte", "encoder.pte", "embedding.pte"} < {file["name"] for file in index["chips"]["SM8650"]["files"]}
    content = b"".join(file.read_bytes() for file in seeing.path.rglob("*") if file.is_file())
    for file in options["images"].iterdir():
        assert file.read_bytes()[60:120] not in content and str(file.parent.name).encode() not in content
    assert inspect(seeing.path).layout.program == "qnn_multimodal_runner"


@pytest.mark.slow
def test_the_checks_fail_on_an_encoder_or_a_table_that_is_not_the_models(seeing, tmp_path):
    sdk.activate()
    other = shutil.copy(seeing.path / QUANTIZED_ENCODER, tmp_path)
    encoder = QuantizedModel(Path(other))
    with Path(other).open("r+b") as file:
        scales = encoder.section("layers.1").weights["mlp.fc2"].scales.clone()
        file.seek(file.read().index(scales.numpy().tobytes()))
        file.write((scales * 1.5).numpy().tobytes())
    with pytest.raises(GateError, match="compiled encoder does not match"):
        check_encoder(seeing.path / "encoder.pte", encoder, seeing.manifest.pictures.format)
    table = QuantizedModel(seeing.path / QUANTIZED).section("embedding").weights[TABLE]
    wrong = QuantizedWeight(table.codes, table.scales.index_fill(0, torch.tensor(301), 1.0), 8)
    with pytest.raises(GateError, match="does not give the quantized model's rows"):
        check_token_table(seeing.path / "embedding.pte", wrong, seeing.manifest.settings.file_methods)


@pytest.mark.slow
def test_internvl_goes_through_both_halves_for_an_old_chip(models, options, tmp_path):
    quantized = qexport.quantize_model(models["internvl"], "SM8450", out=tmp_path / "quantized", **options)
    bundle = qexport.compile_model(quantized.path, "SM8450", mode="kv", out=tmp_path / "bundle")
    assert bundle.manifest.pictures.quality.kl < 0.02 and bundle.verify().encoder
    assert any("not the model's template" in warning for warning in bundle.manifest.warnings)


def test_a_text_bundle_takes_no_picture(bundle, options):
    with pytest.raises(InputError, match="no image encoder"):
        bundle.generate("why", image=options["images"] / "0.png")


def test_the_encoders_predicted_time_is_near_qnns_simulation():
    """Microseconds of benchmarks/encoder.py."""
    tower = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    tower |= {"image_size": 512, "patch_size": 16}
    vision = read_vision({"model_type": "idefics3", "scale_factor": 4, "vision_config": tower}, "SmolVLM-256M")
    assert encoder_microseconds(vision, speed_table().rates["SA8255"]) == pytest.approx(50_300, rel=0.15)
