"""Lookahead decoding, as qnn_llama_runner's eval_mode 2 does it.

Each call also drafts continuations, whose n-grams go into a pool, and verifies those of the pool that start with the
newest token. A guess is taken only where the model chooses the same, so the text is that of plain decoding.
"""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from torch import Tensor

from qexport.htp.call_shapes import Lookahead
from qexport.inference.session import RunnerSession
from qexport.models.wiring import LOGITS

Choose = Callable[[Tensor], int]


class Drafts:
    def __init__(self, shape: Lookahead, text: list[int]) -> None:
        """The runner starts its drafts from random tokens of the prompt. They decide the speed only."""
        self.shape, pick = shape, random.Random(0)
        self.levels = [pick.choices(text, k=shape.window) for _ in range(shape.ngram - 1)]
        self.pool: dict[int, deque[list[int]]] = defaultdict(lambda: deque(maxlen=shape.guesses))

    def tokens(self, newest: int, guesses: list[list[int]]) -> list[int]:
        return [newest, *[token for run in (*self.levels, *guesses) for token in run][1:]]

    def advance(self, logits: Tensor, choose: Choose) -> None:
        end = self.shape.window * len(self.levels)
        starts = self.levels.pop(0)
        self.levels.append([choose(row) for row in logits[end - self.shape.window : end]])
        for start, *rest in zip(starts, *self.levels, strict=True):
            if rest not in self.pool[start]:
                self.pool[start].append(rest)


def continue_with_lookahead(session: RunnerSession, shape: Lookahead, text: list[int], choose: Choose) -> Iterator[int]:
    """The tokens after `text`, of which the session holds all but the last. That stays so at each token yielded."""
    drafts, newest = Drafts(shape, text), text[-1]
    while session.cached < session.context:
        guesses = list(drafts.pool[newest])
        tokens = drafts.tokens(newest, guesses)
        results = session.try_out(session.decode, tokens, shape.parents)
        drafts.advance(results[LOGITS][0], choose)
        rows, first_guess = [0], shape.window * (shape.ngram - 1)
        while rows and session.cached < session.context:
            session.keep(results, rows[:1])
            yield (newest := choose(results[LOGITS][0, rows[0]]))
            guessed = range(first_guess, len(tokens))
            rows = [row for row in guessed if shape.parents[row] in rows and tokens[row] == newest]
