"""Where a bundle's runner and app start and stop, and which releases it names."""

import json

import pytest
import tokenizers
from pytorch_tokenizers import CppHFTokenizer
from transformers import AutoTokenizer, GenerationConfig

import qexport
from qexport.checkpoints.source import Source
from qexport.errors import GateError, InputError
from qexport.plan.methods import check_layout
from qexport.plan.options import ExportOptions
from qexport.runners.table import RUNNERS
from qexport.tokenizer.loading import load_tokenizer
from qexport.tokenizer.tokenizer import Tokenizer

from support.checkpoints import CHATML, VOCABULARY, make_tokenizer
from support.llama_tokenizer import sentencepiece_folder

END_OF_TEXT, IM_START, IM_END = 0, 1, 2
GEMMA_4 = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
PHI = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
GLM = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def plan(checkpoint):
    return qexport.plan_export(checkpoint, "SM8550", context=64, prefill=16)


def write_tokenizer(plan, tokenizer, folder):
    return plan.runner.write_tokenizer(plan, plan.architecture, plan.runtime, tokenizer, folder)


@pytest.fixture
def ship(plan, tmp_path):
    """Returns the setup, the warnings and the runner's tokenizer."""

    def run(inner, stops=(), model_type="llama", vocabulary=VOCABULARY, **settings):
        model = plan.architecture.model_copy(update={"model_type": model_type, "vocabulary": vocabulary})
        changed = plan.model_copy(update={"architecture": model, **settings})
        setup, warnings = write_tokenizer(changed, Tokenizer(tmp_path / "model", inner, list(stops)), tmp_path)
        device = CppHFTokenizer()
        device.load(str(tmp_path / setup.tokenizer_path))
        return setup, warnings, device

    return run


def tokenizer_with(template=CHATML, *specials, **roles):
    inner = make_tokenizer(template)
    inner.add_tokens(list(specials), special_tokens=True)
    for role, name in ({"eos_token": "<|endoftext|>"} | roles).items():
        setattr(inner, role, name)
    return inner


@pytest.mark.parametrize(
    ("config", "generation", "stops"),
    [
        ({"eos_token_id": [0, 2]}, None, [0, 2]),
        ({"text_config": {"eos_token_id": 2}}, None, [0, 2]),
        ({"eos_token_id": 2}, 1, [0, 1, 2]),
        ({"eos_token_id": 50}, 1, [0, 1]),  # an ordinary token
        ({"eos_token_id": 9999}, None, [0]),
    ],
)
def test_stops_come_from_both_configs(config, generation, stops, tmp_path):
    tokenizer_with(None).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    if generation:
        GenerationConfig(eos_token_id=generation).save_pretrained(tmp_path)
    assert Tokenizer(tmp_path).stop_tokens() == stops


@pytest.mark.parametrize(
    ("template", "end"),
    [(CHATML, "<|im_end|>"), (PHI, "<|end|>"), (GLM, "<|user|>"), (GLM.replace("<|", "#"), None), (None, None)],
)
def test_the_marker_after_an_answer_is_a_stop(template, end, tmp_path):
    inner = tokenizer_with(template, "<|user|>", "<|assistant|>", "<|end|>")
    assert inner.convert_ids_to_tokens(Tokenizer(tmp_path, inner).stop_tokens()) == [
        "<|endoftext|>",
        *[end] * bool(end),
    ]


def test_an_adapters_template_brings_its_stop(checkpoint, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}")
    tokenizer = load_tokenizer(Source(location=str(checkpoint)), Source(location=str(tmp_path)))
    assert tokenizer.stops_by_use() == [IM_START, IM_END]


@pytest.mark.parametrize(
    ("template", "model_type", "version", "stop_string", "stops"),
    [
        (CHATML, "llama", "smollm3", "<|im_end|>", [END_OF_TEXT, IM_END]),
        (CHATML.replace("im_start|>", "turn|>"), "llama", "codegen", "<|endoftext|>", [END_OF_TEXT, IM_END]),
        (PHI, "phi3", "llama2", "", [END_OF_TEXT]),  # with phi_4_mini, "<" would end every answer
        (CHATML, "gemma3_text", "gemma3", "<end_of_turn>", [IM_END]),  # only Gemma's names pass the second mask
    ],
)
def test_the_runner_stops_at_the_end_of_a_turn_and_at_no_text(template, model_type, version, stop_string, stops, ship):
    inner = tokenizer_with(template)
    setup, _, device = ship(inner, model_type=model_type)
    found = {device.eos_tok(), *device.encode(stop_string, 0, 0)[:1]}
    assert setup.decoder_model_version == version
    assert sorted(token for token in found if token < VOCABULARY) == stops == setup.runner_stops
    assert RUNNERS["qnn"].stops(setup, None) == set(stops)
    assert device.encode(f"a{stop_string}", 0, 0) == inner.encode(f"a{stop_string}")


def test_the_bundle_keeps_the_models_own_eos_and_the_app_stops_at_both(ship, tmp_path):
    setup, warnings, _ = ship(tokenizer_with(CHATML.replace("im_end", "done"), "<|done|>", "</s>", eos_token="</s>"))
    done, eos = AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids(["<|done|>", "</s>"])
    assert (setup.runner_stops, setup.android.stop_tokens) == ([done], [done, eos])
    assert AutoTokenizer.from_pretrained(tmp_path).eos_token_id == eos
    assert len(warnings) == 1 and "no place for the stop '</s>'" in warnings[0]


@pytest.mark.parametrize("layout", ["qnn", "generic"])
def test_a_model_without_a_stop_is_refused(layout, ship):
    with pytest.raises(GateError, match="in model names no stop token"):
        ship(tokenizer_with(None, eos_token=None), layout=layout)


def test_a_stop_that_the_runner_cannot_be_given_is_refused(ship):
    with pytest.raises(GateError, match="would not stop at 'a'"):
        ship(inner := tokenizer_with(None, eos_token=None), stops=inner.encode("a"))


@pytest.mark.parametrize("layout", ["qnn", "generic"])
def test_lost_text_is_refused(layout, ship):
    inner, pre = tokenizer_with(), tokenizers.pre_tokenizers
    maybe_digits = pre.Split(tokenizers.Regex(r"\d*"), "isolated")
    inner.backend_tokenizer.pre_tokenizer = pre.Sequence([maybe_digits, pre.ByteLevel(add_prefix_space=False)])
    with pytest.raises(GateError, match="would lose text"):
        ship(inner, layout=layout)


def test_other_ids_are_not_called_checked(ship):
    inner = tokenizer_with()
    inner.add_tokens([tokenizers.AddedToken("uick", single_word=True)])
    setup, warnings, _ = ship(inner)
    assert setup.example_prompt == "hello.bin" and not setup.android.ids_match
    assert [" other ids " in warning for warning in warnings] == [True, True]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_gemma_4_has_one_bos_everywhere(adds_bos, ship, tmp_path):
    inner = tokenizer_with(GEMMA_4, "<bos>", "<|turn>", "<turn|>", bos_token="<bos>")
    inner.add_bos_token = adds_bos
    setup, warnings, device = ship(inner, model_type="gemma4_text")
    assert (setup.oldest_runner, setup.example_prompt, warnings) == ("1.5", None, [])
    bundle, bos = Tokenizer(tmp_path), inner.bos_token_id
    typed = device.encode("<bos><|turn>user\nrain<turn|>\n<|turn>model\n", 1, 0)  # what the runner makes of --prompt
    assert typed == bundle.prompt("rain")
    for ids in (typed, bundle.prompt("rain", chat=False), *bundle.windows(bundle.encode("the river stone"), 3)):
        assert ids[0] == bos and ids.count(bos) == 1


def test_a_bos_that_opens_every_turn_starts_no_plain_text(tmp_path):
    assert Tokenizer(tmp_path, tokenizer_with(bos_token="<|im_start|>")).prefix == []


def test_gemma_4_is_refused_for_an_older_runner(plan):
    model = plan.architecture.model_copy(update={"model_type": "gemma4_text"})
    with pytest.raises(InputError, match=r"1\.4 aborts on gemma4"):
        check_layout(ExportOptions.model_construct(layout="qnn", runtime="1.4"), model)


def with_own_split():
    inner, pre = tokenizer_with(), tokenizers.pre_tokenizers
    words = pre.Split(tokenizers.Regex(r"\p{L}+"), "isolated")
    inner.backend_tokenizer.pre_tokenizer = pre.Sequence([words, pre.ByteLevel(False, use_regex=False)])
    return inner


@pytest.mark.parametrize(
    ("make", "settings", "oldest"),
    [
        (tokenizer_with, {"layout": "generic"}, "1.2"),
        (with_own_split, {"layout": "generic"}, "1.4"),
        (lambda: tokenizer_with(CHATML, "<a>", "<a>b"), {"layout": "generic"}, "1.4"),
        (tokenizer_with, {"runtime": "1.3", "mask_rank": 3}, "1.2"),
        (tokenizer_with, {"runtime": "1.1", "mask_rank": 3}, "1.1"),
    ],
)
def test_the_oldest_runner_reads_the_tokenizer(make, settings, oldest, ship):
    setup, _, _ = ship(make(), **settings)
    assert setup.oldest_runner == oldest
    assert (setup.example_prompt == "hello.bin") == (oldest == "1.1")


@pytest.mark.parametrize("layout", ["qnn", "generic"])
def test_a_runtime_that_misreads_the_tokenizer_is_refused(layout, ship):
    with pytest.raises(GateError, match=r"1\.3 would misread .* --runtime 1\.4"):
        ship(with_own_split(), layout=layout, runtime="1.3", mask_rank=3)


def test_the_generic_runner_gets_no_token_past_the_embedding(ship, tmp_path):
    inner = tokenizer_with(CHATML, "<image>")
    _, _, device = ship(inner, layout="generic", vocabulary=len(inner) - 1)
    assert device.vocab_size() == len(inner) - 1 == len(AutoTokenizer.from_pretrained(tmp_path)) - 1


@pytest.mark.parametrize(
    "template",
    ["{{ raise_exception('Name the languages.') if messages[0].content is string }}", "{{ messages[0].language }}"],
)
def test_a_template_that_needs_more_than_text_leaves_a_bundle_without_chat(template, ship, tmp_path):
    inner = tokenizer_with(template)
    setup, (warning,), _ = ship(inner)
    assert "has no chat" in warning and not setup.has_chat
    assert Tokenizer(tmp_path).prompt("rain") == inner.encode("rain")


@pytest.mark.parametrize("layout", ["qnn", "generic"])
def test_a_sentencepiece_model_stops_at_its_eos_or_is_refused(layout, plan, tmp_path):
    source = sentencepiece_folder(tmp_path / "model", "unigram", "TokenizersBackend")
    plan = plan.model_copy(update={"layout": layout})
    setup, _ = write_tokenizer(plan, Tokenizer(source), tmp_path / "out")
    assert (setup.tokenizer_path, setup.runner_stops) == ("tokenizer.model", [2])
    (source / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<s>{% endfor %}")
    if layout == "qnn":
        with pytest.raises(GateError, match="would not stop at '<s>'"):
            write_tokenizer(plan, Tokenizer(source), tmp_path / "other")
