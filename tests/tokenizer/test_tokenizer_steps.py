"""Each construct of a tokenizer.json, read by the runtime's own library and compared with transformers."""

import json

import pytest
import tokenizers
from pytorch_tokenizers import CppHFTokenizer
from tokenizers import AddedToken, Regex, normalizers, processors
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from qexport.runners.byte_escapes import unescape, with_escapes
from qexport.tokenizer.runtime_tokenizer import read_json, save_for_runner, write_json
from qexport.tokenizer.tokenizer import Tokenizer

from support.checkpoints import make_tokenizer
from support.llama_tokenizer import ZEPHYR, sentencepiece_folder

TEXTS = [
    "the-final--countdown, isn't it?!",
    "  if (a[0] != 12345):\n\treturn  \n\n-x- ",
    "Größe\u00a0你好\u3000 42 boats🙂",
]
BEHAVIORS = ("isolated", "contiguous", "merged_with_previous", "merged_with_next", "removed")
SPLITS = {
    f"{behavior}-{kind}-{invert}": [pre.Split(pattern, behavior, invert)]
    for behavior in BEHAVIORS
    for kind, pattern in {"string": "-", "regex": Regex(r"\s|\d{1,2}")}.items()
    for invert in (False, True)
} | {
    "digits-first": [pre.Split(Regex(regex), "isolated") for regex in (r"\p{N}{1,3}", r" ?\p{L}+|\s+|[^\s\p{L}]+")],
    "line-end": [pre.Split(Regex(r" +$"), "isolated")],
    "punctuation": [pre.Punctuation("contiguous"), pre.Digits(individual_digits=True)],
    "whitespace": [pre.Whitespace()],
    "whitespace-split": [pre.WhitespaceSplit()],
    "delimiter": [pre.CharDelimiterSplit("-")],
}
AS_BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


@pytest.fixture(scope="module")
def greedy():
    """A tokenizer whose merges cross every boundary in TEXTS, so that each wrong split shows in the ids."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer, model.decoder = AS_BYTES, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<s>", "</s>"], initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    model.train_from_iterator([text[at : at + 3] for text in TEXTS for at in range(len(text))], trainer)
    return model.to_str()


def runtime(path):
    library = CppHFTokenizer()
    library.load(str(path))
    return library


def shipped(backend, folder):
    inner = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return runtime(folder / save_for_runner(Tokenizer(folder, inner, []), folder))


@pytest.mark.parametrize("name", SPLITS)
def test_a_pre_tokenizer(name, greedy, tmp_path):
    backend = tokenizers.Tokenizer.from_str(greedy)
    backend.pre_tokenizer = pre.Sequence([*SPLITS[name], AS_BYTES])
    device = shipped(backend, tmp_path)
    assert [device.encode(text, 1, 0) for text in TEXTS] == [backend.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("normalizer", [normalizers.Sequence([]), normalizers.Strip(), normalizers.NFC()])
def test_a_normalizer(normalizer, greedy, tmp_path):
    backend = tokenizers.Tokenizer.from_str(greedy)
    backend.normalizer = normalizer
    device = shipped(backend, tmp_path)
    assert [device.encode(text, 1, 0) for text in TEXTS] == [backend.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    ("processor", "start"),
    [
        (processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)]), []),
        (processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]), [0]),
        (processors.TemplateProcessing("</s> <s> $A", special_tokens=[("<s>", 0), ("</s>", 1)]), [1, 0]),
        (processors.RobertaProcessing(("</s>", 1), ("<s>", 0), add_prefix_space=False), [0]),
    ],
)
def test_a_post_processor_starts_a_prompt_and_does_not_end_it(processor, start, greedy, tmp_path):
    backend = tokenizers.Tokenizer.from_str(greedy)
    backend.post_processor = processor
    device, bare = shipped(backend, tmp_path), backend.encode(TEXTS[0], add_special_tokens=False).ids
    assert device.encode(TEXTS[0], 1, 0) == Tokenizer(tmp_path).prompt(TEXTS[0]) == start + bare
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXTS[0]) == backend.encode(TEXTS[0]).ids


@pytest.mark.parametrize(("ignore_merges", "is_one_token"), [(False, False), (True, True)])
def test_a_token_that_no_merge_makes(ignore_merges, is_one_token, greedy, tmp_path):
    content = json.loads(greedy)
    token = content["model"]["vocab"]["zebra"] = len(content["model"]["vocab"])
    content["model"]["ignore_merges"] = ignore_merges
    backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    device = shipped(backend, tmp_path)
    assert device.encode("zebra", 0, 0) == backend.encode("zebra").ids
    assert (device.encode("zebra", 0, 0) == [token]) == is_one_token
    assert device.decode(token) == "zebra"


INST = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }}{{ eos_token }}{% endfor %}"
PHI = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("template", [ZEPHYR, INST, PHI], ids=["zephyr", "inst", "phi"])
def test_spaces_at_the_start_and_after_a_marker(template, scheme, split, llama, tmp_path):
    backend = tokenizers.Tokenizer.from_str(llama)
    backend.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    if template == PHI:
        backend.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")])
    inner = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
    tokenizer = Tokenizer(tmp_path, inner, [])
    device = runtime(tmp_path / save_for_runner(tokenizer, tmp_path))
    for text in (*TEXTS, tokenizer.chat_text("the river", "42 boats", "why not?")):
        assert device.encode(text, 0, 0) == backend.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return AutoTokenizer.from_pretrained(sentencepiece_folder(tmp_path_factory.mktemp("l"))).backend_tokenizer.to_str()


def test_runs_of_spaces_that_are_added_tokens_too(llama, tmp_path):
    content = json.loads(llama) | {"pre_tokenizer": None}
    token = content["model"]["vocab"]["▁▁"] = len(content["model"]["vocab"])
    content["model"]["merges"].insert(0, ["▁", "▁"])
    backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.add_tokens([AddedToken("▁▁", normalized=False)])
    ids = shipped(backend, tmp_path).encode(TEXTS[1], 0, 0)
    assert token in ids and ids == backend.encode(TEXTS[1], add_special_tokens=False).ids


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_escaped_bytes_get_past_llama_main(kind, llama, tmp_path):
    backend = tokenizers.Tokenizer.from_str(llama) if kind == "byte-fallback" else make_tokenizer().backend_tokenizer
    shipped(backend, tmp_path)
    file = next(tmp_path.glob("runner/tokenizer.json"), tmp_path / "tokenizer.json")
    write_json(file, with_escapes(read_json(file)))
    answer = "石 Größe <0x41>\n🙂 你好\x01"
    pieces = [runtime(file).decode(token).encode() for token in backend.encode(answer, add_special_tokens=False).ids]
    printed = b"".join(piece for piece in pieces if len(piece) > 1 or piece.isspace() or 32 < piece[0] < 127)
    assert unescape(printed.decode()).strip() == answer
