"""What quantization cost: perplexity, KL divergence and answers, against the float model."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from qexport.bundle.manifest import Answer, Quality
from qexport.data.chat import Passage, shown
from qexport.data.eval_set import Prompt
from qexport.errors import GateError
from qexport.events import Advance
from qexport.host.cores import cores
from qexport.host.isolation import release_memory
from qexport.host.snapshots import Snapshots
from qexport.host.threads import in_rounds, in_threads
from qexport.inference.session import FloatSession, Session
from qexport.models.kv_buffer import HOST_CALL, head_call
from qexport.plan.memory_needs import TOKENS_PER_CORE
from qexport.quantized.simulation import Simulation
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify import samples
from qexport.verify.advice import Advice

LOOP_TOKENS = 12
POSITION_BAND = 512
# Neighbouring tokens' errors are correlated, so the standard error is that of means over runs of this length.
RUN = 32


def compare(
    reference: Session, other: Session, passages: list[Passage], text: str, backend: str, advance: Advance
) -> Quality:
    scores, done, total = [], 0, sum(len(passage.tokens) for passage in passages)
    step = other.stride * max(1, HOST_CALL // other.stride)
    for passage in passages:
        other.reset()
        rows = []
        for start in range(0, len(passage.tokens), step):
            advance(done + start, total)
            rows.append(_score(reference, other.feed(passage.tokens[start : start + step]), passage.tokens, start))
        scores.append(torch.cat(rows)[passage.scored])
        done += len(passage.tokens)
    return _summary(scores, text, backend)


def compare_simulation(
    reference: FloatSession,
    simulation: Simulation,
    passages: list[Passage],
    text: str,
    advance: Advance,
    snapshots: Snapshots | None = None,
) -> Quality:
    """As `compare` with the simulation's session, but a layer at a time and on every core."""
    head, step = simulation.section("head"), head_call(simulation.model.wiring.vocabulary)

    def score(item: tuple[Passage, dict[str, Tensor]]) -> Tensor:
        (tokens, scored), (states,), own = item[0], item[1].values(), copy.copy(reference)
        starts = range(0, len(tokens), step)
        return torch.cat([_score(own, head(states[:, at : at + step])[0][0].cpu(), tokens, at) for at in starts])[
            scored
        ]

    scores: list[Tensor] = (snapshots and snapshots.latest()) or []
    count = cores() * max(1, TOKENS_PER_CORE // max(len(passage.tokens) for passage in passages))
    for first in range(len(scores), len(passages), count):
        some = passages[first : first + count]
        advance(first, len(passages))
        read = list(zip(some, simulation.read([passage.tokens for passage in some]), strict=True))
        for items in in_rounds(read):
            release_memory()  # each model leaves holes in the heap that the other cannot use
            # A float model that is copied to a GPU a module at a time serves one thread only.
            scores += in_threads(score, items) if reference.device == "cpu" else map(score, items)
            advance(len(scores), len(passages))
        release_memory()
        if snapshots:
            snapshots.offer(scores)
    return _summary(scores, text, "sim")


def perplexity(session: Session, passages: list[Passage]) -> float:
    """Of a model by itself."""
    losses = []
    for tokens, scored in passages:
        session.reset()
        chosen: list[Tensor] = []
        for start in range(0, len(tokens) - 1, HOST_CALL):
            following = torch.tensor(tokens[start + 1 : start + 1 + HOST_CALL])
            logits = session.feed(tokens[start : start + len(following)])
            chosen.append(torch.nn.functional.cross_entropy(logits, following, reduction="none"))
        losses += [torch.cat(chosen)[[row for row in scored if row < len(tokens) - 1]]] if chosen else []
    return float(torch.cat(losses).double().mean().exp())


def _summary(scores: list[Tensor], text: str, backend: str) -> Quality:
    position, kl, agrees, float_loss, loss = torch.cat(scores).double().T
    gap = (loss - float_loss)[loss.isfinite()]
    runs = torch.stack([run.mean() for run in gap.split(max(1, min(RUN, len(gap) // 8)))])
    bands = position // POSITION_BAND
    return Quality(
        text=text,
        backend=backend,
        tokens=len(position),
        float_perplexity=float(float_loss.nanmean().exp()),
        perplexity=float(loss.nanmean().exp()),
        perplexity_change=float(gap.mean().expm1()),
        perplexity_change_error=float(
            gap.mean().exp() * runs.std(correction=min(1, len(runs) - 1)) / math.sqrt(len(runs))
        ),
        kl=float(kl.mean()),
        kl_by_position=[float(kl[bands == band].mean()) for band in bands.unique()],
        top1_agreement=float(agrees.mean()),
    )


def _score(reference: Session, logits: Tensor, tokens: list[int], start: int) -> Tensor:
    """A row for each token from `start` on that has `logits`. The reference has read those before."""
    if not start:
        reference.reset()
    exact = reference.feed(tokens[start : start + len(logits)])
    parts = zip(exact.split(RUN), logits.split(RUN), range(start, start + len(logits), RUN), strict=True)
    return torch.cat([_rows(ours, theirs, tokens[at + 1 : at + 1 + len(ours)], at) for ours, theirs, at in parts])


def _rows(expected: Tensor, actual: Tensor, following: list[int], start: int) -> Tensor:
    """The last token of a window has no successor, and NaN for its two losses."""
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    losses = torch.full((2, len(expected)), math.nan)
    rows = torch.arange(len(following))
    losses[0, rows], losses[1, rows] = -expected[rows, following], -actual[rows, following]
    kl = (expected - actual).mul_(expected.exp()).sum(-1)
    return torch.stack([torch.arange(len(expected)) + start, kl, expected.argmax(-1) == actual.argmax(-1), *losses], 1)


def with_answers(
    quality: Quality,
    reference: FloatSession,
    simulation: Simulation,
    tokenizer: Tokenizer,
    prompts: list[Prompt],
) -> Quality:
    """Answer each prompt. One that leaves no room for a loop to show loses its start."""
    room = reference.context - LOOP_TOKENS
    prompts = [prompt._replace(tokens=prompt.tokens[-room:]) for prompt in prompts]
    asked, stops = [prompt.tokens for prompt in prompts], set(tokenizer.stop_tokens())
    limits = [samples.answer_limit(prompt, reference.context) for prompt in asked]
    exact, rounded = (
        samples.answers(step, asked, limits, stops)
        for step in (samples.float_steps(reference, asked), samples.simulated_steps(simulation, asked))
    )
    answers = [
        Answer(
            prompt=prompt.text,
            float_answer=shown(tokenizer, first),
            quantized_answer=shown(tokenizer, second),
            float_cut=len(first) == limit,
            quantized_cut=len(second) == limit,
        )
        for prompt, first, second, limit in zip(prompts, exact, rounded, limits, strict=True)
    ]
    looping = sum(is_loop(second) and not is_loop(first) for first, second in zip(exact, rounded, strict=True))
    return quality.model_copy(update={"answers": answers, "loops": 2 * looping > len(answers)})


def is_loop(tokens: list[int]) -> bool:
    """Whether the text ends in at least three rounds, and twelve tokens, of one phrase."""
    for period in range(1, len(tokens) // 3 + 1):
        length = max(LOOP_TOKENS, 3 * period)
        if len(tail := tokens[-length:]) == length and tail[period:] == tail[:-period]:
            return True
    return False


def judge(quality: Quality, max_kl: float, advise: Callable[[], Advice]) -> None:
    """Raise for a model that is too far from float, or whose answers mostly loop."""
    if not quality.kl <= max_kl:
        fault = f"is too far from float: its KL on {quality.text} is {quality.kl:.3g}, and --max-kl is {max_kl:g}"
    elif quality.loops:
        fault = "repeats itself in most of its sample answers, where the float model does not"
    else:
        return
    advice = advise()
    raise GateError(
        f"The quantized model {fault}. Nothing was written. {advice.text}",
        figures={"max_kl": max_kl, "recipe_file": advice.file, **quality.model_dump(exclude={"answers"})},
    )
