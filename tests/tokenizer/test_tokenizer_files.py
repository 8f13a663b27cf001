"""The shipped tokenizer files, read by the runtime's own library and compared with transformers."""

import pytest
import sentencepiece
import tokenizers
from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from qexport.runners.android_tokenizer import respell, save_for_android, start_of_module
from qexport.tokenizer.runtime_tokenizer import save_for_runner
from qexport.tokenizer.tokenizer import Tokenizer

from support.checkpoints import CHATML, make_tokenizer
from support.llama_tokenizer import sentencepiece_folder

TEXTS = ["the river carries 42 boats", " why  not?\n\train", "naïve café, 你好 🙂"]
HEADERS = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"
)
VOCABULARY = 400


def generic_folder(folder, backend):
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


def llama_without_its_class(folder):
    backend = AutoTokenizer.from_pretrained(sentencepiece_folder(folder)).backend_tokenizer
    return generic_folder(folder / "generic", backend)


def with_nfc(folder):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()  # as Qwen has
    tokenizer.save_pretrained(folder)
    return folder


def runtime(path):
    library = CppHFTokenizer()
    library.load(str(path))
    return library


@pytest.mark.parametrize(
    ("make", "path"), [(sentencepiece_folder, "runner"), (llama_without_its_class, "runner"), (with_nfc, "runner")]
)
def test_the_runner_and_the_host_both_read_what_transformers_read(make, path, tmp_path):
    source, out = make(tmp_path / "model"), tmp_path / "out"
    assert save_for_runner(Tokenizer(source), out) == path
    original, host = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained(out)
    device = runtime(out / path)
    assert device.eos_tok() == original.eos_token_id
    for text in TEXTS:
        assert device.encode(text, 1, 0) == original.encode(text)
    for text in (*TEXTS, "a</s>b", "cafe\u0301"):
        assert host.encode(text) == original.encode(text)
    answer = original.encode(TEXTS[0], add_special_tokens=False)
    assert "".join(map(device.decode, answer)).strip() == TEXTS[0]  # a token at a time, as the runner prints


def test_a_unigram_tokenizer_is_shipped_as_its_sentencepiece_model(tmp_path):
    source = sentencepiece_folder(tmp_path / "model", "unigram", "TokenizersBackend")
    assert save_for_runner(Tokenizer(source), tmp_path / "out") == "tokenizer.model"
    device = CppSPTokenizer()
    device.load(str(tmp_path / "out/tokenizer.model"))
    reference = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    assert device.encode(TEXTS[0], 0, 0) == reference.encode(TEXTS[0])


def byte_level(template, *specials, stops=()):
    def make(folder):
        tokenizer = make_tokenizer(template)
        tokenizer.add_tokens(list(specials), special_tokens=True)
        tokenizer.save_pretrained(folder)
        GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(list(stops)) or None).save_pretrained(folder)
        return folder

    return make


LLAMA_3 = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|begin_of_text|>")


@pytest.mark.parametrize(
    ("make", "stops"),
    [
        (byte_level(CHATML), ["<|im_end|>"]),
        (byte_level(CHATML, "<|box_end|>", stops=["<|endoftext|>"]), ["<|im_end|>", "<|endoftext|>"]),
        (byte_level(HEADERS, *LLAMA_3, stops=["<|eot_id|>"]), ["<|eot_id|>", "<|im_end|>"]),
        (byte_level("<|begin_of_text|>" + HEADERS, *LLAMA_3, stops=["<|eot_id|>"]), ["<|eot_id|>", "<|im_end|>"]),
        (byte_level(CHATML, "<|eot_id|>"), ["<|im_end|>"]),
        (sentencepiece_folder, ["</s>"]),
    ],
    ids=["smollm2", "qwen", "llama3", "written-bos", "unused-eot", "llama2"],
)
def test_the_android_module_stops_where_the_model_does_and_reads_its_turns(make, stops, tmp_path):
    source = make(tmp_path / "model")
    app, warnings = save_for_android(Tokenizer(source), VOCABULARY, tmp_path)
    original, device = AutoTokenizer.from_pretrained(source), runtime(tmp_path / app.tokenizer)
    module_stops = {device.eos_tok(), device.encode("<|eot_id|>", 0, 0)[0]}  # as the JNI layer's runner finds them
    assert {token for token in module_stops if token < VOCABULARY} == set(original.convert_tokens_to_ids(stops))
    assert warnings == [] and app.stop_texts == [device.decode(token) for token in app.stop_tokens]

    turns = [("user", "why rain"), ("assistant", "the hills"), ("user", "naïve boats")]
    text = original.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns], add_generation_prompt=True, tokenize=False
    )
    tokenizer = Tokenizer(source)
    start = tokenizer.prefix_text if start_of_module(tokenizer) else ""
    opening, answer, rest = respell(text.removeprefix(start), app.renamed).partition("the hills")
    first, second = device.encode(opening + answer, 1, 0), device.encode(rest, 0, 0)
    assert first + second == original.encode(text, add_special_tokens=False)
