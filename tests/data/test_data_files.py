"""Users' data in each of its forms, and what the model is given of it."""

import csv
import gzip
import json
import math
import shutil
import subprocess
import sys
import traceback
from types import SimpleNamespace

import datasets
import httpx2
import huggingface_hub
import pandas
import pyarrow.parquet
import pytest
import torch

import qexport
from qexport.data import rows
from qexport.data.calibration import corpus_from_conversations
from qexport.data.chat import assistant_passages, render, shown, template_warnings
from qexport.data.conversations import Conversation
from qexport.data.eval_set import PROMPTS, eval_set_of
from qexport.data.lm_eval_tasks import load_tasks
from qexport.data.reading import data_files, data_identity, read_data
from qexport.data.sources import CALIBRATION, EVALUATION, DownloadError, data_set_errors, load_data
from qexport.inference.session import FloatSession
from qexport.plan import texts
from qexport.quantize.text_stage import data_warnings
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify import quality
from qexport.worker.data_check import check_data
from qexport.worker.dry_run import dry_run_warnings

from support.checkpoints import CHATML, make_model
from support.pipeline import quiet

PAIRS = [('Was heißt 石, "stone"?', "Stein;\nor rock"), ("None", "007"), ("When?", "2024-01-02")]
STOPS = [2]
SECRET = "my PIN is 7731"


def turns(*texts, system=None):
    messages = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def save(path, content, **dialect):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    elif path.suffix == ".saved":
        datasets.Dataset.from_list(content).save_to_disk(path)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(save(path.with_suffix(""), content).read_bytes()))
    elif path.suffix.lower() in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(content[0]), **dialect)
            writer.writeheader()
            for row in content:
                writer.writerow({key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()})
    elif path.suffix == ".json":
        path.write_text(json.dumps(content, indent=2))
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in content))
    return path


@pytest.fixture
def tokenizer(checkpoint):
    return Tokenizer(checkpoint)


SHAPES = {
    "messages": lambda ask, answer: {"id": 1, "messages": turns(ask, answer)},
    "sharegpt": lambda ask, answer: {
        "conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": answer}]
    },
    "completion": lambda ask, answer: {"Prompt": ask, "Completion ": answer},
    "lists": lambda ask, answer: {"prompt": turns(ask), "completion": turns(ask, answer)[1:]},
    "parts": lambda ask, answer: {
        "messages": turns([{"type": "text", "text": ask}], [{"type": "text", "text": answer}])
    },
    "parts with values": lambda ask, answer: {
        "messages": turns([{"type": "text", "value": ask}], [{"type": "text", "value": answer}])
    },
    "alpaca": lambda ask, answer: {"instruction": ask, "input": "", "output": answer},
    "question": lambda ask, answer: {"question": ask, "answer": answer},
    "preference": lambda ask, answer: {"prompt": ask, "chosen": answer, "rejected": "No."},
    "whole preference": lambda ask, answer: {"prompt": ask, "chosen": turns(ask, answer), "rejected": turns(ask, "No")},
    "implicit preference": lambda ask, answer: {"chosen": turns(ask, answer), "rejected": turns(ask, "No")},
    "sharegpt preference": lambda ask, answer: {
        "conversations": [{"from": "human", "value": ask}],
        "chosen": {"from": "bard", "value": answer},
    },
    "kto": lambda ask, answer: {"prompt": ask, "completion": answer, "label": True},
}
CLEAN = [Conversation(messages=turns(*pair)) for pair in PAIRS]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".CSV", ".parquet", ".jsonl.gz", ".saved"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_form_gives_the_same_conversations(tmp_path, shape, suffix):
    file = save(tmp_path / f"chats{suffix}", [SHAPES[shape](*pair) for pair in PAIRS])
    assert read_data(file, "text") == CLEAN
    assert data_identity(read_data(file, "text")) == data_identity(CLEAN) != data_identity(CLEAN[::-1])


@pytest.mark.parametrize(
    ("suffix", "dialect"),
    [(".jsonl", {}), (".json", {}), (".txt", {}), (".csv", {"delimiter": ";"}), (".tsv", {"delimiter": "\t"})],
)
def test_a_file_as_windows_saves_it(tmp_path, suffix, dialect):
    file = save(
        tmp_path / f"chats{suffix}", [{"prompt": ask, "completion": answer} for ask, answer in PAIRS], **dialect
    )
    file.write_text(f"\n{file.read_text(encoding='utf-8')}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert read_data(file, "text") == [Conversation(messages=turns(*pair)) for pair in PAIRS]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_empty_and_undesirable_rows_are_passed_over(tmp_path, suffix):
    good = [{"id": 1, "prompt": ask, "completion": answer, "label": True} for ask, answer in PAIRS]
    others = [good[0] | {"prompt": "", "completion": ""}, good[0] | {"completion": "Wrong.", "label": False}]
    assert read_data(save(tmp_path / f"a{suffix}", good[:1] + others + good[1:]), "text") == CLEAN
    listed = [{"messages": item.messages} for item in CLEAN] + [{"messages": []}]
    assert read_data(save(tmp_path / f"b{suffix}", listed), "text") == CLEAN


def test_lists_as_pandas_and_numpy_write_them(tmp_path):
    listed = [{"messages": item.messages, "prompt": turns("unused")} for item in CLEAN]
    pandas.DataFrame(listed).to_csv(tmp_path / "a.csv")
    datasets.Dataset.from_list(listed).to_csv(tmp_path / "b.csv")
    pandas.DataFrame([SHAPES["lists"](*pair) for pair in PAIRS]).to_csv(tmp_path / "c.tsv", sep="\t")
    assert [read_data(file, "text") for file in tmp_path.iterdir()] == [CLEAN] * 3
    other_json = '[{"from": "Oslo", "value": 3}]'
    (read,) = read_data(save(tmp_path / "d.csv", [{"prompt": "a", "completion": other_json}]), "text")
    assert read.messages == turns("a", other_json)


def test_a_table_with_a_title_and_stray_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('Chats, 2024\n\nprompt\tcompletion\n"Hi\ta\n5"\t"b" or "c"\n"""d"""\te\n')
    expected = [turns('"Hi', "a"), turns('5"', '"b" or "c"'), turns('"d"', "e")]
    assert [item.messages for item in read_data(tmp_path / "a.tsv", "text")] == expected


def test_alpacas_input_and_history_are_part_of_the_request(tmp_path):
    row = {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello."]], "system": "Count."}
    (read,) = read_data(save(tmp_path / "a.jsonl", [row]), "text")
    assert read.messages == turns("Hi", "Hello.", "Add.\n1, 2", "3", system="Count.")


def test_an_unused_column_is_not_decoded(tmp_path):
    table = pyarrow.Table.from_pylist([SHAPES["question"](*pair) for pair in PAIRS])
    table = table.append_column("sent", pyarrow.array([2**60] * 3, pyarrow.timestamp("ms")))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read_data(tmp_path / "a.parquet", "text") == CLEAN


@pytest.mark.parametrize("saved", [False, True])
def test_a_folder_gives_its_splits_and_travels_as_its_files(tmp_path, saved):
    folder, listed = tmp_path / ".hidden/data [1]", [{"messages": item.messages} for item in CLEAN]
    folder.mkdir(parents=True)
    if saved:
        splits = {"train": datasets.Dataset.from_list(listed[:2]), "test": datasets.Dataset.from_list(listed[2:])}
        datasets.DatasetDict(splits).save_to_disk(folder)
    else:
        for name, row in zip(("train-1.jsonl", "train-2.csv", "test.parquet"), listed, strict=True):
            save(folder / name, [row])
    (folder / "README.md").write_text("No data.")
    for file in data_files(folder):
        (copy := tmp_path / "node" / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    assert not (tmp_path / "node/README.md").exists()
    for place in (folder, tmp_path / "node"):
        assert load_data(str(place), CALIBRATION) == ("a local folder", CLEAN[:2])
        assert read_data(place, EVALUATION) == CLEAN[2:]


def test_reading_imports_no_torch_and_leaves_no_copy(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("Words.")
    (tmp_path / "folder").mkdir()
    names = ("a.jsonl", "a.csv", "folder/a.parquet", "a.saved")
    files = [save(tmp_path / name, [SHAPES["question"]("a", "b")]) for name in names]
    code = (
        "import sys, pathlib; from qexport.data.reading import read_data\n"
        "for name in sys.argv[1:]:\n"
        "    read_data(pathlib.Path(name), 'text'); print(*sorted({'torch', 'datasets'} & set(sys.modules)))"
    )
    for name in ("HF_HOME", "HF_DATASETS_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    command = [sys.executable, "-c", code, tmp_path / "a.txt", *files, tmp_path / "folder"]
    assert subprocess.check_output(command, text=True).splitlines() == [""] * 3 + ["datasets"] * 3
    assert not (tmp_path / "cache").exists()


def test_text_rows_are_one_text_and_a_text_stays_text(tmp_path):
    assert (
        read_data(save(tmp_path / "a.jsonl", [{"text": "石 one"}, {"text": ""}, {"text": "two"}]), "text")
        == "石 one\n\ntwo"
    )
    (tmp_path / "a.txt").write_text('{"name": 1} is an object.')
    assert read_data(tmp_path / "a.txt", "text") == '{"name": 1} is an object.'


def test_tool_calls_of_every_form_are_the_same(tmp_path):
    tools = [{"name": "find", "parameters": {"type": "object"}}]
    calls = [{"name": "find", "arguments": arguments} for arguments in ({"city": "Oslo"}, {"street": 5})]

    def row(call):
        asking = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        messages = [*turns("Hi", system="Be brief."), asking, {"role": "tool", "content": '{"n": 3}'}]
        return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in tools]}

    def sharegpt(call):
        items = [("human", "Hi"), ("function_call", json.dumps(call)), ("observation", '{"n": 3}')]
        listed = [{"from": role, "value": value} for role, value in items]
        return {"conversations": listed, "system": "Be brief.", "tools": json.dumps(tools)}

    def legacy(call):
        messages = [*turns("Hi", system="Be brief."), {"role": "assistant", "function_call": call}]
        return {"messages": [*messages, {"role": "function", "content": {"n": 3}}], "functions": tools}

    files = [
        save(tmp_path / "legacy.jsonl", [legacy(call) for call in calls]),
        save(tmp_path / "arrow.parquet", [row(call) for call in calls]),
        save(tmp_path / "openai.jsonl", [row(call | {"arguments": json.dumps(call["arguments"])}) for call in calls]),
        save(tmp_path / "sharegpt.json", [sharegpt(call) for call in calls]),
    ]
    for file in files:
        assert read_data(file, "text") == [Conversation(**row(call)) for call in calls], file


GOOD = json.dumps({"messages": turns("a", SECRET)}) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"source": "a", "target": "b"}', "has the columns 'source', 'target'"),
        ("a.csv", "left,right\na,b\n", "has the columns 'left', 'right'"),
        ("a.csv", f"{SECRET},b\nc,d\n", "does not name the columns"),
        ("a.jsonl", GOOD + "\n{'messages': []}", "not valid JSON at line 3"),
        ("a.jsonl", GOOD + GOOD.replace('"user"', f'"{SECRET}"'), "Line 2 of .* unknown role in message 1"),
        ("a.jsonl", GOOD + '{"text": "a"}', "mixes text rows and conversations"),
        ("a.jsonl", GOOD.replace('"a"', '"\\ud800"'), "not valid JSON at line 1"),
        ("a.jsonl", GOOD.replace('"a"', f'[{{"type": "image", "url": "{SECRET}"}}]'), "is not text in message 1"),
        ("a.jsonl", GOOD.replace('"a"', "NaN"), "no `content` in message 1 .* NaN"),
        ("a.jsonl", '{"prompt": "a", "completion": NaN}', "no value for 'completion'.* NaN"),
        ("a.jsonl", "\n", "no rows"),
        ("a.jsonl.gz", GOOD, "no whole .gz file"),
        ("a.jsonl", GOOD * 500 + "\udce9", "not UTF-8 text at line 501"),
        ("a.json", "[" + GOOD, "cut short"),
        ("a.json", "[" * 100_000, "more than 64 levels"),
        ("a.jsonl", GOOD.replace('"a"', '[{"text": ' * 40 + '"a"' + "}]" * 40), "more than 64 levels"),
        ("a.jsonl", GOOD.replace('"a"', '[{"text": ' * 400 + '"a"' + "}]" * 400), "more than 64 levels"),
        ("a.jsonl", json.dumps({"text": "a" * 2**20 + "a"}), "more than 1,048,576 characters"),
        ("a.csv", "prompt, completion\na, \n", "has no value for 'completion'"),
        ("a.csv", "prompt,completion\na,b, and c\n", "has 3 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "Line 2 of .* not valid CSV"),
        ("a.csv", f"messages\n[{SECRET}\n", "`messages` that is not JSON"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "cannot be read as Parquet"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_wrong_file_is_refused_by_the_plan_and_not_quoted(checkpoint, tmp_path, name, content, words):
    (tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(qexport.InputError, match=words) as refusal:
        qexport.plan_export(checkpoint, "SM8550", calib=tmp_path / name)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_a_plan_knows_its_data_as_it_read_it(checkpoint, tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(texts, "read_data", lambda *arguments: reads.append(arguments) or read_data(*arguments))
    file, other = (save(tmp_path / name, [SHAPES["question"](*PAIRS[0])]) for name in ("a.jsonl", "b.csv"))
    first, again = (qexport.plan_export(checkpoint, "SM8550", calib=file) for _ in range(2))
    fingerprint = first.fingerprint("weights")
    assert len(reads) == 1 and again.fingerprint("weights") == fingerprint
    assert qexport.plan_export(checkpoint, "SM8550", calib=other).text_identity() == first.text_identity()
    with pytest.raises(qexport.InputError, match="would flatter"):
        qexport.plan_export(checkpoint, "SM8550", calib=file, eval_text=other)

    save(file, [SHAPES["question"](*PAIRS[1])])
    changed = qexport.plan_export(checkpoint, "SM8550", calib=file)
    assert first.fingerprint("weights") == fingerprint != changed.fingerprint("weights")
    with pytest.raises(qexport.InputError, match="changed after the export was planned"):
        data_warnings(first, Tokenizer(checkpoint))


def test_a_dry_run_tells_of_short_data_and_dropped_tools(checkpoint, tmp_path):
    row = {"messages": turns("the river", "carries light"), "tools": [{"name": "find"}]}
    files = [save(tmp_path / f"{count}.jsonl", [row] * count) for count in (16, 2)]
    plans = [qexport.plan_export(checkpoint, "SM8550", calib=file, context=64, prefill=16) for file in (*files, None)]
    (short, dropped), (refused,), default = check_data(plans)
    assert "tokens wanted" in short and "leaves out tools" in dropped and default == []
    assert "would fail" in refused and "too short" in refused
    assert dry_run_warnings(plans[2:]) == [[]]


@pytest.mark.slow
def test_a_dry_run_checks_data_in_a_worker(checkpoint, tmp_path):
    plan = qexport.plan_export(checkpoint, "SM8550", calib=save(tmp_path / "a.jsonl", [{"text": "Few words."}]))
    assert "too short" in dry_run_warnings([plan])[0][0]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_only_the_start_of_a_long_file_is_read(tmp_path, monkeypatch, suffix):
    file = save(tmp_path / f"a{suffix}", [{"prompt": f"{number}", "completion": "b"} for number in range(501)])
    monkeypatch.setattr("qexport.data.reading.MAX_ROWS", 500)
    assert len(read_data(file, "text")) == 500
    monkeypatch.setattr(rows, "FILE_CHARACTERS", 1000)
    monkeypatch.setattr(rows, "ROW_CHARACTERS", 100)
    start = read_data(file, "text")
    assert 10 < len(start) < 200 and start[-1].messages == turns(f"{len(start) - 1}", "b")


def test_a_hub_data_set_is_read_like_a_file(tmp_path, monkeypatch):
    """The `datasets` library prefers a folder of a data set's name to the Hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "team/chats").mkdir(parents=True)
    files = [
        save(folder / name, [SHAPES["messages"](*pair)])
        for name, pair in zip(("train.parquet", "test.parquet"), PAIRS, strict=False)
    ]
    train, test = (read_data(file, "text") for file in files)
    assert load_data("hf:team/chats", CALIBRATION) == ("hf:team/chats", train)
    assert load_data("hf:team/chats", EVALUATION)[1] == load_data("hf:team/chats:default:test", CALIBRATION)[1] == test
    with pytest.raises(qexport.InputError, match="no split dev, only train, test"):
        load_data("hf:team/chats:dev", CALIBRATION)
    with pytest.raises(qexport.InputError, match=r"'other' not found.*default"):
        load_data("hf:team/chats:other:test", CALIBRATION)
    with pytest.raises(DownloadError, match="could not be downloaded"):
        load_data("hf:team/absent", CALIBRATION)


def test_a_hub_data_set_is_planned_by_its_name(checkpoint):
    plan = qexport.plan_export(checkpoint, "SM8550", calib="hf:team/chats", eval_text="hf:team/chats")
    assert (plan.calib_file, plan.calib_task, plan.eval_text) == (None, "hf:team/chats", "hf:team/chats")
    for options, words in (
        ({"calib": "hf:team/chats", "eval_text": "hf:team/chats:train"}, "would flatter"),
        ({"calib": "hf:chats"}, "hf:OWNER/NAME"),
        ({"calib": "team/chats"}, "write hf:team/chats"),
    ):
        with pytest.raises(qexport.InputError, match=words):
            qexport.plan_export(checkpoint, "SM8550", **options)


def test_a_hub_data_set_is_known_and_read_by_its_commit(checkpoint, monkeypatch):
    def plan():
        return qexport.plan_export(checkpoint, "SM8550", calib="hf:team/chats")

    offline = plan()
    assert offline.fingerprint("weights") != offline.fingerprint("weights")
    commits = iter(("a" * 40, "a" * 40, "b" * 40))
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: SimpleNamespace(sha=next(commits)))
    first, same, later = plan(), plan(), plan()
    assert first.fingerprint("weights") == same.fingerprint("weights") != later.fingerprint("weights")

    def load_dataset(repository, config, revision, streaming):
        return {"train": datasets.Dataset.from_list([{"text": revision}])}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    read = load_data(first.calib_data, CALIBRATION, first.calib_identity)
    assert read == ("hf:team/chats at commit aaaaaaa", "a" * 40)


def test_a_download_that_the_hub_refuses_gives_its_answer():
    response = httpx2.Response(429, request=httpx2.Request("GET", "http://hub.invalid"))
    refusal = huggingface_hub.errors.HfHubHTTPError("", response=response, server_message="Slow down")
    with pytest.raises(DownloadError, match="answered 429: Slow down"), data_set_errors("chats"):
        raise ConnectionError from refusal


def test_a_task_that_cannot_load_gets_a_plain_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/old.py").write_text("raise SystemExit")
    task = "task: mine\ntest_split: test\ndoc_to_text: a\ndoc_to_target: b\n"
    for content, words in (
        (task + "dataset_path: old", "loading script, which the datasets library no longer runs"),
        (task + "dataset_path: json\ndataset_kwargs: {data_files: absent.jsonl}", r"cannot load the task file.*absent"),
        ("- a list", "cannot load the task file"),
    ):
        (tmp_path / "task.yaml").write_text(content)
        with pytest.raises(qexport.InputError, match=words):
            load_tasks([str(tmp_path / "task.yaml")])


def test_only_the_assistants_turns_are_scored(tokenizer):
    """Against transformers' own mask, which needs a template with generation tags, and its own loss."""
    chats = [turns("why not?", "the river", "and?", "42 boats", system="wait"), turns("你好", "rain", "unanswered")]
    tagged = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}"
    )
    model, loss, count = make_model(), 0.0, 0
    for chat in chats:
        marked = tokenizer.inner.apply_chat_template(chat, chat_template=tagged, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor([marked["input_ids"]]), torch.tensor([marked["assistant_masks"]])
        loss += model(ids, labels=ids.masked_fill(mask == 0, -100)).loss.item() * mask.sum().item()
        count += mask.sum().item()

    data = [Conversation(messages=chat) for chat in chats]
    unseen = eval_set_of("chats", data, tokenizer, 4096, 128, STOPS)
    measured = quality.compare(FloatSession(model, 128), FloatSession(model, 128), unseen.passages, "", "sim", quiet)
    assert (measured.tokens, len(unseen.passages), unseen.warnings) == (count, 2, [])
    assert measured.float_perplexity == pytest.approx(math.exp(loss / count), 1e-4)
    assert [(text, shown(tokenizer, tokens)) for text, tokens in unseen.prompts] == [
        (text, f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n") for text in PROMPTS
    ]

    assert [len(item.scored) for item in eval_set_of("chats", data[:1], tokenizer, 2, 128, STOPS).passages] == [2]
    assert "cuts off 2 of" in eval_set_of("chats", data, tokenizer, 4096, 32, STOPS).warnings[0]
    with pytest.raises(qexport.InputError, match="no turn of the assistant starts within the context of 16"):
        eval_set_of("chats", data, tokenizer, 4096, 16, STOPS)


def test_a_template_that_rewrites_earlier_turns_is_scored_turn_by_turn(tokenizer):
    thinking = "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
    tokenizer.inner.chat_template = CHATML.replace("{{ m.content }}", thinking)
    passages = assistant_passages(tokenizer, Conversation(messages=turns("a", "one", "b", "two")), 128, STOPS)
    written = [shown(tokenizer, [tokens[row + 1] for row in scored]) for tokens, scored in passages]
    assert written == ["(hm)one<|im_end|>", "(hm)two<|im_end|>"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_turn_without_weight_is_read_and_not_scored(tokenizer, tmp_path, mark):
    messages = turns("a", "one", "b", "two")
    messages[1] |= mark
    (chat,) = read_data(save(tmp_path / "a.jsonl", [{"messages": messages}]), "text")
    ((tokens, scored),) = assistant_passages(tokenizer, chat, 128, STOPS)
    assert shown(tokenizer, [tokens[row + 1] for row in scored]) == "two<|im_end|>"
    assert "one" in shown(tokenizer, tokens)


def test_a_rows_variables_reach_the_template_and_cannot_replace_it(tokenizer, tmp_path):
    tokenizer.inner.chat_template = "{% if enable_thinking is false %}(quick){% endif %}" + CHATML
    variables = [{"enable_thinking": False}, {"chat_template": "other"}]
    listed = [{"messages": turns("a", "b"), "chat_template_kwargs": item} for item in variables]
    quick, replacing = read_data(save(tmp_path / "a.jsonl", listed), "text")
    assert shown(tokenizer, next(assistant_passages(tokenizer, quick, 128, STOPS)).tokens).startswith("(quick)")
    with pytest.raises(qexport.InputError, match=r"Line 2 of .* has 'chat_template' in"):
        render(tokenizer, replacing)


@pytest.mark.parametrize(
    "call", ["c.name + ' ' + c.arguments | tojson", "c.name + ' ' + c.arguments", "c.name ~ ' ' ~ c.arguments"]
)
def test_a_call_is_written_as_json_whatever_form_the_template_wants(tokenizer, call):
    loop = "{% for c in m.tool_calls | map(attribute='function') %}{{ " + call + " }}{% endfor %}"
    tokenizer.inner.chat_template = "{% for m in messages %}" + loop + "{% endfor %}"
    calls = [{"type": "function", "function": {"name": "find", "arguments": {"city": "石"}}}]
    chat = Conversation(messages=[*turns("a"), {"role": "assistant", "content": "", "tool_calls": calls}])
    assert shown(tokenizer, render(tokenizer, chat)) == 'find {"city": "石"}'
    assert template_warnings(tokenizer, [chat]) == []


def test_what_a_template_drops_or_refuses_is_said(tokenizer):
    chat = Conversation(messages=turns("a", "b", system=SECRET), tools=[{"function": {"name": "f"}}], place="Line 7")
    assert "leaves out tools, so" in template_warnings(tokenizer, [chat])[0]
    tokenizer.inner.chat_template = "{{ tools | tojson }}" + CHATML
    assert template_warnings(tokenizer, [chat]) == [] and '"name": "f"' in shown(tokenizer, render(tokenizer, chat))
    tokenizer.inner.chat_template = "{{ raise_exception('System role not supported: ' + messages[0].content) }}"
    with pytest.raises(qexport.InputError, match=r"Line 7 is refused .*: System role not supported\.") as refusal:
        render(tokenizer, chat)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_calibration_windows_start_with_a_conversation_and_hold_some_out(tokenizer):
    data = [Conversation(messages=turns(f"boat {number}", "the river")) for number in range(16)]
    for wanted, count in ((128, 2), (4096, 4)):
        corpus = corpus_from_conversations(data, "file", "chats", tokenizer, wanted, 64)
        texts = [shown(tokenizer, window) for window in corpus.windows]
        assert [len(window) for window in corpus.windows] == [64] * count
        assert all(text.startswith("<|im_start|>user\nboat") for text in texts)
        assert len(corpus.held_out_conversations) >= 2
        assert not any(f"{item.messages[0]['content']}<" in "".join(texts) for item in corpus.held_out_conversations)
    with pytest.raises(qexport.InputError, match="too short"):
        corpus_from_conversations(data[:2], "file", "chats", tokenizer, 128, 64)


@pytest.mark.slow
def test_conversations_in_two_forms_give_one_model_and_a_report_without_their_text(
    checkpoint, tiny_options, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team/chats").mkdir(parents=True)
    pairs = [(f"boat {number}", "the river carries light") for number in range(64)]
    sources = [save(tmp_path / "a.csv", [SHAPES["alpaca"](*pair) for pair in pairs]), "hf:team/chats"]
    save(tmp_path / "team/chats/train.jsonl", [SHAPES["sharegpt"](*pair) for pair in pairs])
    first, second = (
        qexport.export(checkpoint, "SM8550", out=f"out{number}", **tiny_options | {"calib": source}).manifest
        for number, source in enumerate(sources)
    )
    assert first.files["quantized.safetensors"] == second.files["quantized.safetensors"]
    assert second.calibration.source == "dataset"
    assert (first.quality.text, first.quality.tokens) == ("the assistant's turns in a held-out part of a.csv", 128)
    assert "boat" not in first.model_dump_json() + (tmp_path / "out0/README.md").read_text()
