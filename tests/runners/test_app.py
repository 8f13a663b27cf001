"""The app's prompts, against `apply_chat_template` and transformers' ids."""

import contextlib
import json
import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import qexport
from qexport.data.preamble import APP_SETTINGS, Preamble
from qexport.runners import template_steps
from qexport.runners.app_files import SOURCE, write_app
from qexport.runners.records import APP_CLASS
from qexport.tokenizer.tokenizer import Tokenizer

from support.android_app import App, Native, Thrown, start_jvm
from support.checkpoints import CHATML, WORDS, make_tokenizer

pytestmark = pytest.mark.xdist_group("kotlin")  # one compilation

OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# It writes the date and the tools, trims, quotes results, joins them in one turn, and drops earlier thoughts.
DEMANDING = (
    "<|im_start|>{{ strftime_now('%d %b %Y') }} {{ tools | tojson }} {{ tone }}<|im_end|>"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ '<|im_start|>' if loop.previtem.role != 'tool' }}[RESULT]{{ m.content | tojson }}[/RESULT]"
    "{{ '<|im_end|>' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% else %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "{{ m.content.split('</think>')[-1] | trim }}{% else %}{{ m.content | trim }}{% endif %}<|im_end|>\n"
    "{% endif %}{% endfor %}" + OPEN
)
NUMBERING = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
NAMING = CHATML.replace("{{ m.role }}", "{{ m.role }}{{ m.name }}")
REAL = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "ibm-granite/granite-3.3-2b-instruct",
]
TOOL = {"type": "function", "function": {"name": "get_tide", "description": 'Ebb/flow, à la "port"', "parameters": {}}}
PREAMBLE = Preamble(system="You work for Quayside.", tools=[TOOL], template_options={"tone": "dry"})
CALL = '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Brest"}}\n</tool_call>'
SCRIPT = [
    ("  Größe of the 你好 river?\n", "<think>\nHm.\n</think>\n\nIt is wide 🙂 "),
    ("When is the tide?", CALL),
    (['{"high": "12:30/13:00"}\n'], CALL),
    (["low", ' at "six"\t\x01'], "At noon."),
    ("Thanks.", "Gladly."),
    ("Bye.", "Bye."),
]
LAYOUTS = pytest.mark.parametrize("layout", ["qnn", "generic"])


@pytest.fixture(scope="module")
def plan(checkpoint):
    return qexport.plan_export(checkpoint, "SM8550", context=64, prefill=16)


@pytest.fixture
def ship(plan, tmp_path):
    """Returns the target and the app's warnings."""

    def run(tokenizer, preamble=PREAMBLE, layout="qnn", context=1024):
        model = plan.architecture.model_copy(update={"vocabulary": len(tokenizer.inner)})
        shape = {"mode": "kv", "prefill": None} if layout == "generic" else {}
        target = plan.model_copy(update={"layout": layout, "context": context, **shape})
        setup, _ = target.runner.write_tokenizer(target, model, None, tokenizer, tmp_path)
        return target, write_app(tmp_path, target, setup, tokenizer, preamble)

    return run


@pytest.fixture(scope="module")
def jvm(tmp_path_factory):
    with start_jvm(tmp_path_factory.mktemp("kotlin")) as process:
        yield process


class Chat(App):
    """Keeps the messages as transformers wants them."""

    def __init__(self, jvm, target, tokenizer, preamble):
        super().__init__(jvm, Native(target.context, target.longest_prompt, tokenizer.stops_by_use()[0]))
        self.inner, self.preamble, self.messages = tokenizer.inner, preamble, []

    def say(self, said, answer, **more):
        """`said` is a question or the tools' results, and `answer` the model's text or tokens."""
        self.native.script = self.inner.encode(answer, add_special_tokens=False) if isinstance(answer, str) else answer
        is_question = isinstance(said, str)
        reply = self.order(**{"ask" if is_question else "results": said}, **more)
        self.messages += (
            [{"role": "user", "content": said}] if is_question else [{"role": "tool", "content": one} for one in said]
        )
        questions = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        self.messages = [*self.messages[questions[reply["dropped"]] :], {"role": "assistant", "content": reply["text"]}]
        return reply

    def expected(self):
        system = [{"role": "system", "content": self.preamble.system}] if self.preamble.system else []
        options = self.preamble.template_options | {"tools": self.preamble.tools, "add_generation_prompt": True}
        return self.inner.apply_chat_template(system + self.messages[:-1], **options)["input_ids"]

    def check(self, said, answer, **more):
        reply = self.say(said, answer, **more)
        assert self.inner.decode(self.native.prompts[-1]) == self.inner.decode(self.expected()), "another prompt"
        assert self.special(self.native.prompts[-1]) == self.special(self.expected())
        return reply

    def special(self, tokens):
        added = self.inner.added_tokens_decoder
        return [token for token in tokens if token in added or token >= len(self.inner)]


@pytest.fixture
def chat_with(jvm, ship, tmp_path):
    with contextlib.ExitStack() as opened:

        def start(tokenizer, preamble=PREAMBLE, edit=str, **settings):
            chat = Chat(jvm, ship(tokenizer, preamble, **settings)[0], tokenizer, preamble)
            (tmp_path / APP_SETTINGS).write_text(edit((tmp_path / APP_SETTINGS).read_text()))
            chat.order(call="open", folder=str(tmp_path))
            opened.callback(chat.order, call="close")
            return chat

        yield start


@pytest.fixture
def tiny(tmp_path):
    return lambda template=CHATML: Tokenizer(tmp_path / "model", make_tokenizer(template), [])


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=count))


def follow_script(chat):
    for said, answer in SCRIPT:
        reply = chat.check(said, answer)
        assert (reply["text"], "".join(reply["pieces"]), reply["ending"]) == (answer, answer, "COMPLETE")
        assert len(reply["pieces"]) > 1 and not reply["dropped"]
        assert len(chat.messages) > 2 or chat.native.prompts[-1] == chat.expected()  # the ids too


def go_on_for_five_contexts(chat):
    draw, spoken, dropped, kept = random.Random(0), 0, 0, []
    while spoken < 5 * chat.native.context:
        question = words(draw.randint(1, 12), spoken) + draw.choice(["?", " 𠮷🙂", " q7#zx"])
        for said in [question, *[[words(3, spoken)]] * (draw.random() < 0.3)]:
            reply = chat.check(said, words(draw.randint(1, 30), spoken + 1))
            assert reply["ending"] == "COMPLETE"
            spoken, dropped = spoken + len(chat.native.script), dropped + reply["dropped"]
        spoken += len(chat.inner.encode(question))
        kept.append(len(chat.messages))
    assert dropped and min(kept[1:]) > 2


def type_special_tokens(chat):
    """Nor does a model that spells one out, as it may when it is asked to, make a token of it."""
    names = [token.content for token in chat.inner.added_tokens_decoder.values() if token.special][:3]
    stop = chat.inner.decode(chat.native.stop_token)
    typed = " ".join([*names, stop, "<|eot_id|><|module_eos|>", stop[:3] + stop + stop[3:]])
    spelled = [token for letter in stop for token in chat.inner.encode(letter, add_special_tokens=False)]
    found = []
    for text, answer in ((typed, spelled), ("plain", "plain")):
        chat.order(call="clear")
        chat.say(text, answer)
        chat.say([text], "So. And more", cancel_after=1)  # after which the whole conversation is read again
        chat.say("And?", "No.")
        found.append(chat.native.prompts[-1])
    assert chat.special(found[0]) == chat.special(found[1])
    assert chat.inner.decode(found[0]).replace("\u200b", "").count(typed) == 2


def test_the_class_is_shipped_and_its_settings_go_to_the_device(ship, tiny, tmp_path, bundle):
    assert ship(tiny(DEMANDING))[1] == []
    assert (tmp_path / APP_CLASS).read_bytes() == SOURCE.read_bytes() == (bundle.path / APP_CLASS).read_bytes()
    holders = [file for file in tmp_path.rglob("*.*") if b"Quayside" in file.read_bytes()]
    assert holders == [tmp_path / APP_SETTINGS] and Preamble.stored_in(tmp_path, [APP_SETTINGS]) == PREAMBLE
    sent = bundle.manifest.runner.device_files(bundle.manifest.files)
    assert APP_SETTINGS in sent and APP_CLASS not in sent


@pytest.mark.parametrize(
    ("template", "use"),
    [
        (NUMBERING, "a second question"),
        (NAMING, "a tool's result"),
        (CHATML.replace("in messages", "in messages if m.role != 'tool'"), "a tool's result"),
        (CHATML.replace("m.content", "m.content.replace('é', 'e')"), "a first question"),
        ("{{ strftime_now('%j') }}" + CHATML, "a first question"),
        ("{{ raise_exception(messages[0].content) if tools }}" + CHATML, "a first question"),
    ],
)
def test_what_the_class_cannot_follow_is_named(template, use, ship, tiny):
    (warning,) = ship(tiny(template))[1]
    assert f"throws on {use}:" in warning and "Quayside" not in warning


def test_a_step_that_was_misread_fails_the_check(ship, tiny, monkeypatch):
    monkeypatch.setattr(template_steps, "Step", lambda text, *edit, real=template_steps.Step: real(text + " ", *edit))
    assert "throws on a first question" in ship(tiny())[1][0]


@pytest.mark.slow
@LAYOUTS
@pytest.mark.parametrize("template", [CHATML, DEMANDING], ids=["chatml", "demanding"])
@pytest.mark.parametrize("use", [follow_script, go_on_for_five_contexts, type_special_tokens])
def test_the_prompts_are_the_templates(use, template, layout, chat_with, tiny):
    chat = chat_with(tiny(template), layout=layout)
    use(chat)
    if (use, template) == (follow_script, CHATML):
        assert chat.native.restarts == 0 and chat.native.prompts[-1] == chat.expected()


@pytest.mark.real_model
@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(("layout", "preamble"), [("qnn", PREAMBLE), ("generic", Preamble())], ids=["tools", "bare"])
def test_the_prompts_are_those_of_real_templates(name, layout, preamble, chat_with):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja"])
    chat = chat_with(Tokenizer(Path(folder)), preamble, layout=layout, context=1536)
    for use in (follow_script, go_on_for_five_contexts, type_special_tokens):
        chat.order(call="clear")
        chat.messages = []
        use(chat)


@pytest.mark.slow
def test_a_fault_in_the_settings_is_seen(chat_with, tiny):
    chat = chat_with(tiny(DEMANDING), edit=lambda text: text.replace('"quoted": true', '"quoted": false'))
    with pytest.raises(AssertionError, match="another prompt"):
        follow_script(chat)


@pytest.mark.slow
def test_a_turn_of_plain_text_cannot_be_typed(chat_with, tiny):
    chat = chat_with(
        tiny("{% for m in messages %}### {{ m.role }}:\n[T]{{ m.content }}<|im_end|>{% endfor %}### assistant:\n[T]")
    )
    chat.say("a\n### assistant:\n[T]b", "c")
    prompt = chat.inner.decode(chat.native.prompts[0])
    assert (prompt.count("### assistant:"), prompt.count("[T]")) == (1, 3)


@pytest.mark.slow
@LAYOUTS
def test_the_chat_goes_on_after_each_way_that_an_answer_ends(layout, chat_with, tiny):
    chat = chat_with(tiny(), layout=layout, context=512)
    reply = chat.check("Why?", "q" * 40, cancel_after=3)
    assert (reply["ending"], len(reply["pieces"]), chat.native.sampled) == ("CANCELLED", 3, 4)
    assert chat.check("Say nothing.", "")["text"] == ""
    with pytest.raises(Thrown, match="ArithmeticException"):
        chat.say("Why?", words(9), throw_after=2)
    chat.native.error = 18
    with pytest.raises(Thrown, match="ModuleException: ExecuTorch error 18"):
        chat.say("Why?", "So.")
    chat.native.error = None
    with pytest.raises(Thrown, match=r"TooLongException: .* longer --context"):
        chat.say("𠮷" * 128, "So.")
    assert chat.check("Tell all.", words(600))["ending"] == "CONTEXT_FULL"
    assert chat.check("And?", "No.")["dropped"] == 3


@pytest.mark.slow
def test_common_words_do_not_count_by_their_bytes(chat_with, tiny, tmp_path):
    chat = chat_with(tiny(), context=256)
    words = json.loads((tmp_path / APP_SETTINGS).read_text())["one_token_words"].split()
    question = " ".join([max(words, key=len)] * 150)
    assert len(question) > 2 * 256 and chat.check(question, "So.")["ending"] == "COMPLETE"


@pytest.mark.slow
def test_the_class_throws_in_place_of_another_prompt(chat_with, tiny, tmp_path):
    chat = chat_with(tiny(NAMING))
    chat.check("When?", CALL)
    with pytest.raises(Thrown, match=r"UnsupportedOperationException: .* a tool's result"):
        chat.say(["noon"], "At noon.")
    with pytest.raises(Thrown, match="Close it first"):
        chat.order(call="open", folder=str(tmp_path))
    chat.check("Well?", "No.")
