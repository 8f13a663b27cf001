"""Checkpoints in Meta's and llama2.c's formats, against ExecuTorch's implementation of Meta's model."""

import base64
import io
import json
import os

import pytest
import pytorch_tokenizers  # noqa: F401  (it crashes if it is first loaded after the emulator has run)
import sentencepiece
import tiktoken
import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from qexport.batch.file_transfer import Parcel, local_inputs, with_inputs
from qexport.checkpoints.meta import read_params
from qexport.errors import InputError
from qexport.quantize.checkpoint import open_checkpoint
from qexport.tokenizer import runtime_tokenizer
from qexport.tokenizer.tokenizer import Tokenizer

from support.checkpoints import VOCABULARY, edit_json, prose
from support.opening import checked, opened, planned
from support.pipeline import CONTEXT, drive, emulate, error, float_logits, quantize, random_tokens

SIZES = {"dim": 64, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1, "norm_eps": 1e-5, "multiple_of": 32}
LLAMA_3 = SIZES | {"vocab_size": VOCABULARY, "rope_theta": 500000.0, "use_scaled_rope": True, "rope_scale_factor": 32}
LLAMA_2 = SIZES | {"vocab_size": -1}
RANKS = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257, b" the": 258, b"er": 259, b"42": 260}
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXT = "the river, Größe 1242 and\n\n the 你好 🙂"


@torch.no_grad()
def metas_model(params):
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_dim": 96, "generate_full_logits": True}
    model = construct_transformer(ModelArgs(**params | sizes)).eval()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=weight.shape[1] ** -0.5)
    return model


@torch.no_grad()
def metas_logits(model, length=40):
    return model(torch.tensor([random_tokens(length)]))[0]


def write_tiktoken(folder, ranks=RANKS):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tokenizer.model").write_text("".join(lines))


def write_sentencepiece(folder, model_type="bpe"):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose().splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type=model_type,
        hard_vocab_limit=False,
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def save_llama_3(folder, params=LLAMA_3):
    model = metas_model(params)
    torch.save(model.state_dict() | {"rope.freqs": torch.ones(16)}, folder / "consolidated.00.pth")
    (folder / "params.json").write_text(json.dumps(params | {"instruct": False}))
    write_tiktoken(folder)
    return folder, model


def save_stories(folder, **saving):
    """As llama2.c's trainer does."""
    model = metas_model(SIZES)
    model.output.weight = model.tok_embeddings.weight
    tensors = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    arguments = SIZES | {"vocab_size": VOCABULARY, "max_seq_len": 256, "dropout": 0.1, "hidden_dim": None}
    content = {"model": tensors, "model_args": arguments, "iter_num": 9, "best_val_loss": torch.tensor(1.0)}
    torch.save(content, folder / "stories.pt", **saving)
    write_sentencepiece(folder)
    return folder / "stories.pt", model


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_llama_3, save_stories])
def test_the_compiled_file_gives_the_logits_of_metas_model(save, tmp_path):
    path, original = save(tmp_path)
    model = checked(opened(path))
    assert error(float_logits(model), metas_logits(original)) < 1e-4
    assert error(drive(emulate(quantize(model, "16a16w"), tmp_path)), metas_logits(original)) < 0.04


@pytest.mark.parametrize(
    "params", [LLAMA_2, LLAMA_2 | {"use_hf_rope": True, "rope_theta": 1e5}, LLAMA_3 | {"rope_scale_factor": 8}]
)
def test_each_kind_of_rope_is_metas_at_far_positions(params, tmp_path):
    folder, original = save_llama_3(tmp_path, params)
    model = opened(folder / "consolidated.00.pth").float_model()
    assert error(float_logits(model, prompt=997), metas_logits(original, 1000)) < 2e-4
    assert error(float_logits(model, prompt=997), metas_logits(metas_model(LLAMA_3), 1000)) > 2e-3


def test_a_file_from_an_old_torch_is_read_and_travels(tmp_path):
    path, original = save_stories(tmp_path, _use_new_zipfile_serialization=False)
    plan = planned(path)
    assert (plan.architecture.max_context, plan.architecture.mlp_width) == (256, 96)
    moved = open_checkpoint(with_inputs(plan, map(Parcel.of_input, local_inputs(plan).values())))
    assert moved.identity == plan.weights_identity() == planned(tmp_path).weights_identity()
    assert error(float_logits(moved.float_model()), metas_logits(original)) < 1e-4


def test_sentencepieces_ids_are_kept(tmp_path):
    path, file = save_stories(tmp_path)[0], tmp_path / "tokenizer.model"
    model = ModelProto.FromString(file.read_bytes())
    for rank, piece in enumerate(model.pieces[259:269]):  # as in Llama 2's, some early pieces are merged last
        piece.score = -1e4 - rank
    file.write_bytes(model.SerializeToString())
    tokenizer, original = opened(path).tokenizer(), sentencepiece.SentencePieceProcessor(str(file))
    assert tokenizer.prompt(TEXT + prose(200)) == original.encode(TEXT + prose(200), add_bos=True)
    assert tokenizer.stop_tokens() == [original.eos_id()]
    write_sentencepiece(tmp_path, "unigram")
    with pytest.raises(InputError, match="does not split text as"):
        opened(path)


def test_tiktokens_ids_are_kept_and_the_chat_format_is_asked_for(tmp_path):
    folder, _ = save_llama_3(tmp_path)
    encode = tiktoken.Encoding("tiny", pat_str=LLAMA_3_WORDS, mergeable_ranks=RANKS, special_tokens={}).encode
    first = len(RANKS)
    assert opened(folder).tokenizer().prompt(TEXT) == [first, *encode(TEXT)]
    edit_json(folder / "params.json", instruct=None)
    with pytest.raises(InputError, match=r'"instruct": false.*"instruct": true'):
        planned(folder)

    edit_json(folder / "params.json", instruct=True)
    tokenizer = opened(folder).tokenizer()
    user, assistant = ([first + 6, *encode(role), first + 7, *encode("\n\n")] for role in ("user", "assistant"))
    assert tokenizer.prompt("the") == [first, *user, 257, first + 9, *assistant]
    assert tokenizer.stop_tokens() == [first + 1, first + 8, first + 9]

    write_tiktoken(folder, RANKS | {b"ab": 261})
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert opened(folder).tokenizer().prompt("ab") == [261]


def test_llama_2_is_a_chat_model_only_with_its_template(tmp_path):
    write_sentencepiece(save_llama_3(tmp_path, LLAMA_2)[0])
    assert not opened(tmp_path).tokenizer().has_chat
    for instruct in (True, None):
        edit_json(tmp_path / "params.json", instruct=instruct)
        with pytest.raises(InputError, match=r"put the chat_template\.jinja"):
            planned(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("[INST] {{ messages[0].content }} [/INST]")
    assert opened(tmp_path).tokenizer().chat_text("a") == "[INST] a [/INST]"


@pytest.mark.parametrize(("dim", "layers", "factor"), [(2048, 16, 32), (3072, 28, 32), (4096, 32, 8)])
def test_the_rope_factor_follows_from_the_shape_of_metas_releases(dim, layers, factor, tmp_path):
    save_llama_3(tmp_path)
    edit_json(tmp_path / "params.json", dim=dim, n_layers=layers, rope_scale_factor=None)
    assert read_params(tmp_path / "consolidated.00.pth").config()["rope_parameters"]["factor"] == factor
    assert f"scaled by {factor}" in planned(tmp_path).notes[0]


@pytest.mark.parametrize("save", [save_llama_3, save_stories])
def test_the_runtime_loads_the_tokenizer(save, tmp_path):
    tokenizer = opened(save(tmp_path)[0]).tokenizer()
    shipped = tmp_path / "bundle" / runtime_tokenizer.save_for_runner(tokenizer, tmp_path / "bundle")
    assert runtime_tokenizer.load(shipped).encode(TEXT, bos=1) == tokenizer.prompt(TEXT)
    assert Tokenizer(tmp_path / "bundle").prompt(TEXT) == tokenizer.prompt(TEXT)


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def add_code(folder):
    file = folder / "consolidated.00.pth"
    torch.save(torch.load(file) | {"extra": RunsCode(folder / "ran")}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "params.json", rope_scale_factor=None), 'Add "rope_scale_factor"'),
        (lambda folder: edit_json(folder / "params.json", quantization_args={"bits": 4}), "'quantization_args'"),
        (lambda folder: edit_json(folder / "params.json", n_heads="two"), "n_heads is 'two'"),
        (lambda folder: edit_json(folder / "params.json", n_layers=1), "unexpected tensors model.layers.1"),
        (lambda folder: edit_json(folder / "params.json", max_seq_len=CONTEXT // 2), "context 64 is too long"),
        (lambda folder: (folder / "params.json").unlink(), "no params.json beside it"),
        (lambda folder: (folder / "tokenizer.model").unlink(), "has no tokenizer"),
        (lambda folder: (folder / "tokenizer.model").write_bytes(b"\0\1"), "tokenizer .* does not load"),
        (lambda folder: (folder / "consolidated.01.pth").touch(), "split for several GPUs"),
        (lambda folder: os.truncate(folder / "consolidated.00.pth", 999), "truncated"),
        (lambda folder: (folder / "consolidated.00.pth").write_text("<html>"), "not a file of PyTorch weights"),
        (add_code, "would run code"),
    ],
)
def test_what_is_open_or_wrong_is_refused(damage, message, tmp_path):
    damage(save_llama_3(tmp_path)[0])
    with pytest.raises(InputError, match=message):
        opened(tmp_path).float_model()
    assert not (tmp_path / "ran").exists()
