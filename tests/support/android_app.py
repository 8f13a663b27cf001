"""Conversation.kt in a JVM. The stand-in for its module has the runtime's own tokenizer, and a script for a model."""

import codecs
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from pytorch_tokenizers import CppHFTokenizer

from qexport.runners.app_files import SOURCE

STAND_INS = sorted((Path(__file__).parents[1] / "runners/kotlin").glob("*.kt"))
ORG_JSON = Path(os.environ.get("ORG_JSON_JAR", "/usr/share/java/com.android.json.jar"))  # Android's own, from Debian
QNN = 4


class Thrown(Exception):
    """By the class."""


def start_jvm(folder):
    if not (shutil.which("kotlinc") and ORG_JSON.is_file()):
        pytest.skip("needs kotlinc and org.json, as .ci/run installs them")
    jar = folder / "app.jar"
    subprocess.run(
        ["kotlinc", "-Werror", "-cp", ORG_JSON, "-include-runtime", "-d", jar, SOURCE, *STAND_INS], check=True
    )
    command = ["java", "-cp", f"{jar}{os.pathsep}{ORG_JSON}", "AppKt"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


class Native:
    """What the JNI layer and the two runners do around a model. An assertion stands for an abort."""

    def __init__(self, context, longest_prompt, stop):
        self.context, self.longest_prompt, self.stop_token = context, longest_prompt, stop
        self.library, self.is_open, self.restarts = None, False, 0
        self.prompts = []  # the cache's tokens whenever an answer starts
        self.script, self.error = [], None

    def create(self, model_type, model, tokenizer, temperature):
        assert not self.is_open and Path(model).name == "model.pte"
        if self.library is None:
            self.library = CppHFTokenizer()
            self.library.load(tokenizer)
        self.is_qnn, self.is_open, self.cache = model_type == QNN, True, []

    def generate(self, prompt, seq_len, echo):
        assert self.is_open and prompt and not echo and seq_len == self.context
        if self.error:
            return {"error": self.error}
        tokens = self.library.encode(prompt, int(self.is_qnn and not self.cache), 0)
        self.cache += tokens
        assert len(self.cache) <= self.longest_prompt
        self.prompts.append(list(self.cache))
        self.stopping, self.sampled, self.events = False, 0, self._answer(len(tokens))
        return self.advance()

    def _answer(self, prompt_tokens):
        """The last token never reaches the cache, and the first is never taken for a stop."""
        utf8 = codecs.getincrementaldecoder("utf-8")()
        for index, token in enumerate([*self.script, self.stop_token, *self.script, self.stop_token]):
            self.sampled += 1
            try:
                piece = self.library.decode(token).encode()
            except UnicodeDecodeError as part:
                piece = part.object
            if text := utf8.decode(piece):
                yield {"piece": text}
            if self.stopping or (index and token == self.stop_token) or len(self.cache) >= self.context - 1:
                break
            self.cache.append(token)
        yield {"stats": json.dumps({"prompt_tokens": prompt_tokens, "generated_tokens": index})}

    def advance(self):
        return next(self.events)

    def stop(self):
        self.stopping = not self.is_qnn

    def reset(self):
        if not self.is_qnn:
            self.cache, self.restarts = [], self.restarts + 1

    def close(self):
        self.is_open, self.restarts = False, self.restarts + 1


class App:
    def __init__(self, jvm, native):
        self.jvm, self.native = jvm, native

    def order(self, **fields):
        while True:
            print(json.dumps(fields or {}), file=self.jvm.stdin, flush=True)
            reply = json.loads(self.jvm.stdout.readline())
            if "thrown" in reply:
                raise Thrown(reply["thrown"])
            if "native" not in reply:
                return reply
            try:
                fields = getattr(self.native, reply["native"])(*reply["arguments"])
            except AssertionError:
                with contextlib.suppress(Thrown):
                    self.order(error=1)  # so that the JVM is free for the next test
                raise
