import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qexport import InputError
from qexport.bundle.manifest import MANIFEST
from qexport.device import inspect
from qexport.htp.pte import MethodTypes, TensorType
from qexport.runners.table import RUNNERS

from support.checkpoints import edit_json
from support.inprocess import run

pytestmark = pytest.mark.xdist_group("bundle")


def read_layout(methods):
    return RUNNERS["qnn"].read_layout(SimpleNamespace(methods=methods))


@pytest.fixture(scope="module")
def content(bundle):
    return (bundle.path / "model.pte").read_bytes()


@pytest.fixture(scope="module")
def scratch_file(tmp_path_factory):
    return tmp_path_factory.mktemp("inspect") / "[b]changed.pte"


def test_describes_a_bundle_as_its_manifest_does(bundle, content):
    found, settings = inspect(bundle.path), bundle.manifest.settings
    assert (found.backends, found.methods) == (["QNN HTP"], ["kv_forward", "prefill_forward"])
    assert (found.chip.soc, found.chip.htp, found.chip.weight_sharing) == ("SM8550", 73, True)
    assert (found.qnn_version, found.shards) == (bundle.manifest.versions["qnn"], 1)
    for name in ("mode", "context", "prefill", "kv_bits", "mask_rank"):
        assert getattr(found.layout, name) == getattr(settings, name)
    assert (found.layout.runners, found.android_obstacle) == ("1.4 and later", None)
    assert sum(found.bytes.values()) == len(content)
    assert found.bytes["QNN context 1"] > 0.9 * len(content)


@pytest.mark.parametrize(
    ("target", "code", "message"),
    [
        (("--soc", "sm8550", "--qnn-version", "2.60.0", "--runtime", "1.4.1"), 0, "reads this layout"),
        (("--soc", "QCS9100"), 0, "same HTP version"),
        (("--soc", "Snapdragon 8 Gen 2"), 0, "compiled for SM8550"),
        (("--runtime", "1.5"), 0, "ships with QNN 2.37"),
        (("--soc", "SM8450"), 3, "Export with --soc SM8450"),
        (("--soc", "SM7675"), 3, "SM7675 has 4 MB"),
        (("--qnn-version", "2.37"), 3, "QNN 2.37 refuses"),
        (("--qnn-version", "2.9"), 3, "QNN 2.9 refuses"),
        (("--runtime", "1.2"), 3, "export with --runtime 1.2"),
        (("--runtime", "1.0"), 3, "Use a runner of that release."),
        (("--soc", "[/x]"), 2, "'[/x]' is unknown"),
        (("--qnn-version", "new"), 2, "'new' is not a version"),
    ],
)
def test_judges_a_target(bundle, capsys, target, code, message):
    result = run(capsys, "inspect", bundle.path / "model.pte", *target)
    assert result.code == code
    assert message in result.words


def test_json_with_a_failed_check(bundle, capsys):
    result = run(capsys, "inspect", bundle.path, "--json", "--soc", "SM8450")
    document = json.loads(result.out)
    assert (result.code, document["layout"]["context"], document["checks"][0]["status"]) == (3, 64, "failed")


def test_imports_no_torch(bundle):
    script = (
        "import sys, qexport.cli, qexport.device; qexport.device.inspect(sys.argv[1]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, bundle.path], text=True) == "False\n"


@pytest.mark.parametrize("xnnpack", [True, False])
def test_names_another_backend(scratch_file, capsys, xnnpack):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(torch.nn.Linear(64, 64), (torch.zeros(1, 64),))
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()] if xnnpack else [])
    scratch_file.write_bytes(edge.to_executorch().buffer)
    found = inspect(scratch_file)
    assert (found.backends, found.methods, found.layout) == (["XNNPACK"] if xnnpack else [], ["forward"], None)
    assert found.bytes["constant tensors"] >= 4 * 64 * 64
    result = run(capsys, "inspect", scratch_file, "--soc", "SM8550")
    assert result.code == 3
    assert f"is for {'XNNPACK' if xnnpack else 'the CPU'}, not for Qualcomm's HTP" in result.words


def method(tokens, rank=4, masks=1, key=(1, 2, 32)):
    mask = TensorType((1, 1, tokens, 64)[-rank:], 16)
    new = TensorType((*key, tokens), 8)
    row = TensorType((1, tokens), 32)
    return MethodTypes([row, *[mask] * masks, row], [TensorType((1, tokens, 320), 16), new, new], [], [])


@pytest.mark.parametrize(
    ("decode", "prefill", "mode", "runners", "obstacle"),
    [
        (method(1), None, "kv", "1.4 and later", "kv file"),
        (method(1, rank=3), method(16, rank=3), "hybrid", "1.1 to 1.3", None),
        (method(1, rank=3, key=(1, 32)), method(16, rank=3, key=(1, 32)), "hybrid", "1.0 only", "16-bit cache"),
        (method(1, masks=2), method(16, masks=2), "hybrid", "1.4 and later", "sliding window"),
        (method(8), method(16), "lookahead", "1.4 and later", "lookahead file"),
        (method(1), method(64), "hybrid", "1.5 and later", None),
    ],
)
def test_layouts_by_their_shapes(decode, prefill, mode, runners, obstacle):
    methods = {"kv_forward": decode, "get_n_layers": MethodTypes([], [], [], [])}
    layout = read_layout(methods | ({"prefill_forward": prefill} if prefill else {}))
    assert (layout.mode, layout.context, layout.kv_bits, layout.runners) == (mode, 64, 8, runners)
    assert obstacle in layout.android_obstacle if obstacle else layout.android_obstacle is None


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"", "empty"), (b"GGUF\3\0\0\0", "a GGUF model"), (b"version https://git-lfs", "Git LFS"), (b"hello", "ET12")],
)
def test_names_what_is_no_pte(scratch_file, capsys, start, message):
    scratch_file.write_bytes(start)
    result = run(capsys, "inspect", scratch_file)
    assert result.code == 2
    assert "[b]changed.pte is not a .pte" in result.words and message in result.words


@pytest.mark.parametrize(
    ("name", "message"), [("none.pte", "No such file"), (".", "not a bundle"), ("x" * 300, "long")]
)
def test_a_path_with_nothing_to_inspect(tmp_path, capsys, name, message):
    result = run(capsys, "inspect", tmp_path / name)
    assert result.code == 2 and message in result.words


@given(st.data())
def test_any_truncated_file_is_refused(content, scratch_file, data):
    scratch_file.write_bytes(content[: data.draw(st.integers(0, 200) | st.integers(0, len(content) - 1))])
    with pytest.raises(InputError, match=r"truncated|not a \.pte"):
        inspect(scratch_file)


@settings(max_examples=300)
@given(st.randoms(use_true_random=False), st.integers(1, 12))
def test_any_altered_file_gets_an_answer(content, scratch_file, random, changes):
    altered = bytearray(content)
    description = int.from_bytes(content[16:24], "little")  # nothing in the compiled code is interpreted
    for _ in range(changes):
        altered[random.randrange(description)] = random.randrange(256)
    scratch_file.write_bytes(altered)
    try:
        found = inspect(scratch_file, soc="SM8550", qnn_version="2.51", runtime="1.4")
    except InputError as error:
        assert str(scratch_file) in str(error)
    else:
        assert json.loads(found.model_dump_json())["checks"]


def test_a_bundle_is_judged_by_its_tokenizer_and_model_version_too(bundle, tmp_path, capsys):
    folder = shutil.copytree(bundle.path, tmp_path / "bundle")
    setup = bundle.manifest.runner.model_dump() | {"decoder_model_version": "gemma4"}
    edit_json(folder / MANIFEST, runner=setup)
    assert inspect(folder).layout.runners == "1.5 and later"
    assert [run(capsys, "inspect", folder, "--runtime", release).code for release in ("1.4.1", "1.5")] == [3, 0]


@pytest.mark.parametrize(
    ("head_sizes", "constants", "oldest"),
    [((8, 8), (), "1.4"), ((8, 16), (), "1.5"), ((8, 8), ("get_n_self_layers",), "1.5")],
)
def test_gemma_4s_caches_need_a_later_runner(head_sizes, constants, oldest):
    def tensors(*shapes):
        return [SimpleNamespace(shape=shape, bits=16) for shape in shapes]

    caches = [(1, 1, size, 1) for size in head_sizes] + [(1, 1, 1, size) for size in head_sizes]
    decode = SimpleNamespace(inputs=tensors((1, 1), (1, 1, 1, 64), (1, 1)), outputs=tensors((1, 1, 320), *caches))
    assert read_layout({"kv_forward": decode} | dict.fromkeys(("get_n_layers", *constants))).oldest_runner == oldest
