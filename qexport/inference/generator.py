"""Writing an answer a token at a time, as the device's runner does."""

import itertools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from qexport.data.chat import shown
from qexport.errors import InputError
from qexport.events import Generated, Listener
from qexport.inference.lookahead import continue_with_lookahead
from qexport.inference.requests import Decoding, Generation, StopReason
from qexport.inference.session import RunnerSession, Session
from qexport.tokenizer.tokenizer import Tokenizer


class Generator:
    """Answers one prompt after another. Where a prompt goes on from the last answer, only its new part is read."""

    def __init__(self, session: Session, tokenizer: Tokenizer, stops: Collection[int], decoding: Decoding) -> None:
        self.session, self.tokenizer, self.stops, self.decoding = session, tokenizer, stops, decoding
        self.random = torch.Generator().manual_seed(decoding.seed)
        self.cached: list[int] = []

    def answer(self, prompt: list[int], listener: Listener) -> Generation:
        room = self.session.context - len(prompt)
        if room < 1:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, and the context holds {self.session.context}. Shorten it."
            )
        tokens: list[int] = []
        sent, stop = "", None
        for token in itertools.islice(self._continue(prompt), min(room, self.decoding.max_tokens)):
            self.cached = prompt + tokens
            if tokens and token in self.stops:  # the runner does not test the first token
                stop = token
                break
            tokens.append(token)
            # A character may span tokens; until it is whole it decodes as U+FFFD.
            text = shown(self.tokenizer, tokens).rstrip("\ufffd")
            listener(Generated(text[len(sent) :]))
            sent = text
        text = shown(self.tokenizer, tokens)
        listener(Generated(text[len(sent) :]))
        reason: StopReason = "context" if len(tokens) == room else "max_tokens"
        return Generation(
            text=text,
            ids=tokens,
            prompt_ids=prompt,
            stop_reason=reason if stop is None else "stop_token",
            stop_id=stop,
            seed=self.decoding.seed if self.decoding.temperature else None,
        )

    def _continue(self, prompt: list[int]) -> Iterator[int]:
        session = self.session
        if not 0 < len(self.cached) < len(prompt) or prompt[: len(self.cached)] != self.cached:
            session.reset()
            self.cached = []
        yield (token := self._choose(session.feed(prompt[len(self.cached) :])[-1]))
        if isinstance(session, RunnerSession) and session.lookahead:
            yield from continue_with_lookahead(session, session.lookahead, [*prompt, token], self._choose)
            return
        while True:
            yield (token := self._choose(session.feed([token])[-1]))

    def _choose(self, logits: Tensor) -> int:
        return sample(logits, self.decoding, self.random)


def sample(logits: Tensor, decoding: Decoding, random: torch.Generator) -> int:
    """One of the likeliest tokens that together reach `top_p`."""
    if decoding.temperature == 0:
        return int(logits.argmax())
    scaled = (logits - logits.max()).double() / decoding.temperature
    chances, tokens = scaled.softmax(-1).sort(descending=True)
    chances[chances.cumsum(-1) - chances >= decoding.top_p] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=random)])
