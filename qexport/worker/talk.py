"""The worker's side of `generate` and `chat`."""

from collections.abc import Iterable
from pathlib import Path

from qexport.bundle.manifest import Manifest
from qexport.bundle.stored import Backend, StoredModel
from qexport.data.chat import template_warnings
from qexport.data.conversations import Conversation, Message
from qexport.errors import InputError
from qexport.events import Listener, Notice
from qexport.inference.generator import Generator
from qexport.inference.requests import Decoding, Generation
from qexport.runners.target import Target
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.worker.evaluation import open_session, open_tokenizer
from qexport.worker.sight import Sight


def generate(
    bundle: StoredModel,
    backend: Backend,
    request: str | Conversation,
    decoding: Decoding,
    templated: bool,
    pictures: list[Path],
    listener: Listener,
) -> Generation:
    tokenizer = open_tokenizer(bundle)
    sight = Sight(bundle, backend, tokenizer, pictures)
    if isinstance(request, Conversation):
        prompt = sight.prompt(sight.shown_in(request))
        for warning in template_warnings(tokenizer, [request]):
            listener(Notice(warning))
    else:
        prompt = tokenizer.prompt(request, templated)
    if not prompt:
        raise InputError("The prompt is empty. Give some text with --prompt.")
    if (longest := _longest_prompt(bundle, backend)) < len(prompt) < bundle.manifest.settings.context:
        listener(Notice(f"The prompt has {len(prompt)} tokens. The device's runner aborts on more than {longest}."))
    generator = _generator(bundle, backend, tokenizer, decoding)
    generator.session.pictures = sight.rows_in(prompt)
    return generator.answer(prompt, listener)


def chat(
    bundle: StoredModel,
    backend: Backend,
    start: Conversation,
    turns: Iterable[str],
    decoding: Decoding,
    pictures: list[Path],
    listener: Listener,
) -> list[Message]:
    """Answer each turn, and return the whole conversation. The pictures go with the first."""
    tokenizer, longest = open_tokenizer(bundle), _longest_prompt(bundle, backend)
    trial = start.with_messages([*start.messages, {"role": "user", "content": "Hi"}])
    for warning in template_warnings(tokenizer, [trial]):
        listener(Notice(warning))
    generator, sight = _generator(bundle, backend, tokenizer, decoding), Sight(bundle, backend, tokenizer, pictures)
    transcript, remembered = list(start.messages), start
    for turn in turns:
        question = {"role": "user", "content": turn}
        whole = start.with_messages([*remembered.messages, question])
        whole = sight.shown_in(whole) if len(transcript) == len(start.messages) else whole
        asked, prompt = _fitted(sight, whole, longest)
        if len(prompt) > longest:
            listener(Notice(f"That turn was left out: its prompt has {len(prompt)} tokens, and {longest} fit."))
            continue
        if asked != whole:
            listener(Notice(f"A prompt may have {longest} tokens, so the oldest turns were dropped."))
        generator.session.pictures = sight.rows_in(prompt)
        generation = generator.answer(prompt, listener)
        if generation.stop_reason != "stop_token":
            cause = "--max-tokens" if generation.stop_reason == "max_tokens" else "the end of the context"
            listener(Notice(f"The answer was cut off by {cause}."))
        answer = {"role": "assistant", "content": generation.text}
        transcript += [question, answer]
        remembered = start.with_messages([*asked.messages, answer])
    return transcript


def _fitted(sight: Sight, conversation: Conversation, longest: int) -> tuple[Conversation, list[int]]:
    """The conversation less as many of its oldest exchanges as must go, and its prompt. The system prompt stays."""
    while len(prompt := sight.prompt(conversation)) > longest:
        messages = conversation.messages
        requests = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
        if len(requests) < 2:
            break
        conversation = conversation.with_messages(messages[: requests[0]] + messages[requests[1] :])
    return conversation, prompt


def _evicting_target(bundle: StoredModel, backend: Backend) -> Target | None:
    """The float model has no evictor."""
    settings = bundle.manifest.settings
    return settings if isinstance(settings, Target) and settings.sinks and backend != "float" else None


def _longest_prompt(bundle: StoredModel, backend: Backend) -> int:
    target = _evicting_target(bundle, backend)
    return target.longest_runner_prompt if target else bundle.manifest.settings.longest_prompt


def _generator(bundle: StoredModel, backend: Backend, tokenizer: Tokenizer, decoding: Decoding) -> Generator:
    manifest = bundle.manifest
    stops = (
        manifest.settings.runner.stops(manifest.runner, tokenizer)
        if isinstance(manifest, Manifest)
        else manifest.stop_tokens
    )
    session = open_session(bundle, backend, evicts=_evicting_target(bundle, backend) is not None)
    return Generator(session, tokenizer, stops, decoding)
