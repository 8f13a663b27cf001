import json

import pytest

from qexport.data.conversations import Conversation
from qexport.data.preamble import APP_SETTINGS, Preamble
from qexport.errors import InputError
from qexport.inference.requests import request_of

CLOCK = {"name": "get_time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": CLOCK}]
HI = {"role": "user", "content": "Hi"}


def system(text):
    return {"role": "system", "content": text}


def chat(text=None, **more):
    return Conversation(messages=[system(text), HI] if text else [HI], **more)


@pytest.mark.parametrize("content", [TOOLS, [CLOCK], CLOCK, {"model": "m", "tools": TOOLS}])
def test_tools_are_read_as_people_save_them(content, tmp_path):
    (file := tmp_path / "tools.json").write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert Preamble.given(None, file).tools == Preamble.given(None, content).tools == TOOLS


@pytest.mark.parametrize("text", ["secret", '["secret"]', '[{"about": "secret"}]', "[" + " " * 2**20 + "]"], ids=len)
def test_bad_tools_are_refused_and_not_quoted(text, tmp_path):
    (file := tmp_path / "tools.json").write_text(text)
    with pytest.raises(InputError, match="tools") as error:
        Preamble.given(None, file)
    assert "secret" not in str(error.value)


def test_template_options_get_their_types():
    typed = ["enable_thinking=False", " effort = low", "n=3", "sum=a=b"]
    assert Preamble.given(None, None, typed).template_options == {
        "enable_thinking": False,
        "effort": "low",
        "n": 3,
        "sum": "a=b",
    }
    for wrong in (["thinking"], ["a b=1"], ["a=1", "a=2"]):
        with pytest.raises(InputError, match="template option"):
            Preamble.given(None, None, wrong)


def test_only_what_all_conversations_share_is_a_default():
    assert Preamble.shared_by([chat("A", tools=TOOLS)] * 2) == Preamble(system="A", tools=TOOLS)
    assert Preamble.shared_by([chat("A", tools=TOOLS), chat("B", tools=TOOLS)]) == Preamble(tools=TOOLS)
    assert Preamble.shared_by([chat("A"), chat()]) == Preamble.shared_by([chat("A")]) == Preamble()


def test_the_flags_replace_what_the_data_has():
    data = [chat("A", tools=TOOLS, chat_template_kwargs={"a": 1, "b": 1}), chat()]
    first, second = Preamble(system="B", tools=[], template_options={"a": 2}).imposed_on(data)
    assert first == chat("B", chat_template_kwargs={"a": 2, "b": 1})
    assert second == chat("B", chat_template_kwargs={"a": 2})
    assert Preamble(system="").imposed_on(data)[0].messages == [HI] and Preamble().imposed_on(data) == data


def test_a_request_gets_the_flags_then_its_own_parts_then_the_bundles():
    stored = Preamble(system="stored", tools=TOOLS)
    assert request_of("Hi", None, True, Preamble(), stored) == chat("stored", tools=TOOLS)
    assert request_of("Hi", None, True, Preamble(system="flag"), stored) == chat("flag", tools=TOOLS)
    assert request_of(None, [system("own"), HI], True, Preamble(), stored) == chat("own", tools=TOOLS)
    assert request_of("Hi", None, True, Preamble(system="", tools=[]), stored) == "Hi"
    assert request_of("Hi", None, False, Preamble(), stored) == "Hi"


def test_it_is_stored_whole(tmp_path):
    preamble = Preamble(system="Größe\r\n", tools=TOOLS, template_options={"a": False})
    preamble.store_in(tmp_path)
    assert Preamble.stored_in(tmp_path, [APP_SETTINGS]) == preamble and Preamble.stored_in(tmp_path, []) == Preamble()
