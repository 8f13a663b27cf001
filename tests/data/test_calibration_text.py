import pytest

import qexport
from qexport.data.builtin_corpus import corpus_for
from qexport.data.calibration import corpus_from_text
from qexport.files.textfile import read_corpus
from qexport.tokenizer.tokenizer import Tokenizer

from support.checkpoints import prose
from support.wikitext import local_wikitext

QUICK = {"mode": "kv", "context": 64, "calib_tokens": 128}
IM_START = 1


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer(checkpoint)


def test_windows_hold_chat_turns_and_nothing_held_out(tokenizer):
    tokens = tokenizer.encode(prose())
    corpus = corpus_from_text(prose(), "file", "prose", tokenizer, 256, 64)
    assert [len(window) for window in corpus.windows] == [64] * 4
    assert [IM_START in window for window in corpus.windows] == [True, False, True, False]
    assert corpus.windows[3] == tokens[192:256] and corpus.held_out == tokens[256:]


def test_a_short_text_still_holds_some_out(tokenizer):
    corpus = corpus_from_text(prose(120), "file", "prose", tokenizer, 4096, 64)
    assert 64 <= corpus.calibration.tokens < 4096 and len(corpus.held_out) >= corpus.calibration.tokens // 8


def test_a_bom_and_line_ends_do_not_change_the_text(tmp_path):
    (tmp_path / "windows.txt").write_bytes(("\r\n" + prose().replace("\n", "\r\n")).encode("utf-8-sig"))
    assert read_corpus(tmp_path / "windows.txt", "text") == prose().strip()


def test_the_packaged_text_alternates_chats_with_plain_text_and_holds_some_out(tokenizer):
    corpus = corpus_for(tokenizer, 16_384, 1024, "no network")
    assert [len(window) for window in corpus.windows] == [1024] * 16
    assert [window[0] == IM_START for window in corpus.windows] == [True, False] * 8
    seen = tokenizer.decode([token for window in corpus_for(tokenizer, 10**6, 64, "").windows for token in window])
    held_out = [line for line in tokenizer.decode(corpus.held_out).splitlines() if len(line) > 100]
    assert len(held_out) > 10 and not any(line[:60] in seen for line in held_out)


def test_the_packaged_text_is_repeated_only_to_fill_one_window(tokenizer):
    assert corpus_for(tokenizer, 2**18, 1024, "").calibration.tokens < 2**17
    assert [len(window) for window in corpus_for(tokenizer, 2**17, 2**17, "").windows] == [2**17]


@pytest.mark.slow
def test_lm_evals_wikitext_calibrates_from_its_train_split(checkpoint, tmp_path, monkeypatch):
    local_wikitext(tmp_path, monkeypatch, [{"page": f" = Page {seed} = \n{prose(120, seed)}"} for seed in range(3)])
    calibration = qexport.export(checkpoint, "SM8550", calib="WikiText", verify=False, **QUICK).manifest.calibration
    assert (calibration.source, calibration.name, calibration.tokens) == ("task", "wikitext", 128)


@pytest.mark.slow
def test_without_a_download_the_default_falls_back_and_says_so(checkpoint, tmp_path):
    events, options = [], QUICK | {"calib_tokens": 192, "eval_tokens": 64}
    manifest = qexport.export(checkpoint, "SM8550", out=tmp_path / "out", listener=events.append, **options).manifest
    (notice,) = [event.text for event in events if isinstance(event, qexport.Notice)]
    assert "WikiText could not be downloaded" in notice
    assert manifest.calibration.source == "sampled" and "wikitext" in manifest.calibration.fallback_reason
    assert manifest.quality.text == "a held-out part of the model-written text that qexport carries"
    assert [(run.file, run.prefill_calls, run.first_position) for run in manifest.verification.runs] == [
        ("model.pte", 0, 63)
    ]


def test_an_explicit_task_does_not_fall_back(checkpoint, tmp_path):
    with pytest.raises(qexport.QexportError, match=r"wikitext could not be downloaded.*--calib"):
        qexport.export(checkpoint, "SM8550", calib="wikitext", out=tmp_path / "out", **QUICK | {"calib_tokens": 256})
    assert not list(tmp_path.iterdir())


def test_only_a_failed_download_falls_back(checkpoint, tmp_path, monkeypatch):
    local_wikitext(tmp_path, monkeypatch, ["not json"])
    with pytest.raises(qexport.QexportError, match=r"DatasetGenerationError|JSON|Arrow"):
        qexport.export(checkpoint, "SM8550", **QUICK | {"calib_tokens": 320})
