"""Greedy answers, all in step, so that one pass through the weights serves every prompt."""

import itertools
from collections.abc import Callable, Collection, Sequence

import torch

from qexport.inference.session import FloatSession
from qexport.models.picture_rows import PictureRows
from qexport.quantized.simulation import Memory, Simulation

ANSWER_TOKENS, CAPTION_TOKENS = 24, 48

# From the new tokens of each sequence to the likeliest next one of each. One that has ended has none, and gets any.
Step = Callable[[list[list[int]]], list[int]]


def answer_limit(prompt: list[int], context: int) -> int:
    return min(ANSWER_TOKENS, context - len(prompt))


def answers(step: Step, prompts: list[list[int]], limits: list[int], stops: Collection[int]) -> list[list[int]]:
    written: list[list[int]] = [[] for _ in prompts]
    going, unread = set(range(len(prompts))), prompts
    while going:
        unread = [[token] for token in step(unread)]
        going = {index for index in going if unread[index][0] not in stops}
        for index in going:
            written[index] += unread[index]
        going = {index for index in going if len(written[index]) < limits[index]}
        unread = [tokens if index in going else [] for index, tokens in enumerate(unread)]
    return written


def float_steps(reference: FloatSession, prompts: list[list[int]], pictures: Sequence[PictureRows] = ()) -> Step:
    """One batch, in which the shorter prompts are padded on the left."""
    visible, cache = torch.empty(len(prompts), 0, dtype=torch.int64, device=reference.device), None

    @torch.no_grad()
    def step(unread: list[list[int]]) -> list[int]:
        nonlocal visible, cache
        longest = max(map(len, unread))
        tokens = torch.tensor([[-1] * (longest - len(row)) + row for row in unread], device=reference.device)
        visible = torch.cat([visible, tokens >= 0], 1)
        positions = (visible.cumsum(1) - 1).clamp(0, reference.context - 1)[:, -longest:]
        inputs = {"input_ids": tokens.clamp(min=0)}
        if pictures and cache is None:
            embedded = reference.model.get_input_embeddings()(inputs["input_ids"]).split(1)
            shown = zip(pictures, embedded, unread, strict=True)
            inputs = {"inputs_embeds": torch.cat([own.over(rows, len(row) - longest) for own, rows, row in shown])}
        result = reference.model(
            **inputs,
            attention_mask=visible,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        cache = result.cache
        return list(result.logits[:, -1].argmax(-1).tolist())

    return step


def simulated_steps(simulation: Simulation, prompts: list[list[int]], longest: int = ANSWER_TOKENS) -> Step:
    head = simulation.section("head")
    memories = [Memory(simulation.model, len(prompt) + longest, simulation.device) for prompt in prompts]

    def step(unread: list[list[int]]) -> list[int]:
        read = simulation.read([*filter(None, unread)], memories=[*itertools.compress(memories, unread)])
        last = [states[:, -1:] for wires in read for states in wires.values()]
        chosen = iter(head(torch.cat(last, 1))[0][0].argmax(-1).tolist())
        return [next(chosen) if tokens else 0 for tokens in unread]

    return step
