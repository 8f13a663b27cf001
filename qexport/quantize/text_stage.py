"""The text to calibrate on, and the text to measure quality on."""

from functools import partial

from qexport.data import builtin_corpus
from qexport.data.calibration import HELD_OUT_TOKENS, Corpus, Origin, corpus_from_conversations, corpus_from_text
from qexport.data.chat import render, template_warnings
from qexport.data.eval_set import EvalSet, eval_set_of, eval_set_of_windows
from qexport.data.lm_eval_tasks import task_text
from qexport.data.preamble import Preamble
from qexport.data.reading import Data, public_name
from qexport.data.sources import CALIBRATION, EVALUATION, DownloadError, load_data
from qexport.errors import InputError
from qexport.events import Advance, Notice
from qexport.host.cache import digest
from qexport.host.isolation import run_in_fork
from qexport.host.stages import Stages
from qexport.plan.plan import Plan
from qexport.quantize.checkpoint import Checkpoint
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.answers import Question, questions_of

DEFAULT_TASK = "wikitext"
HELD_OUT = "a held-out part of {}"
CHARACTERS_PER_TOKEN = 16  # more than any tokenizer packs into one


def calibration_text(stages: Stages, plan: Plan, checkpoint: Checkpoint) -> Corpus:
    key = digest(checkpoint.identity, plan.text_identity(), plan.calib_file and public_name(plan.calib_file))
    stage, read = "Read the calibration text", partial(_read_text, plan, checkpoint)
    try:
        if plan.calib_data and not plan.calib_identity:  # a data set whose commit is unknown is not cached
            corpus = stages.run(stage, read)
        else:
            corpus = stages.result_of(stages.pending(stage, stages.entry("text", key), Corpus, read))
    except DownloadError as error:
        if plan.calib_task:
            raise DownloadError(f"{error} Try again, or give a text file with --calib.") from error
        stages.listener(Notice(f"WikiText could not be downloaded, so calibration uses {builtin_corpus.NAME}."))
        corpus = stages.run(stage, partial(_read_builtin_text, plan, checkpoint))
    stages.warnings += _corpus_warnings(plan, corpus)
    if corpus.held_out_conversations and plan.verify and not plan.eval_text:
        # Now, so that conversations with nothing to score cost no time.
        stages.aside("tokenizer", lambda: _held_out_conversations(plan, corpus, checkpoint.tokenizer()))
    return corpus


def _corpus_warnings(plan: Plan, corpus: Corpus) -> list[str]:
    if corpus.calibration.tokens >= plan.calib_tokens:
        return corpus.warnings
    short = f"The calibration text gave {corpus.calibration.tokens} of the {plan.calib_tokens} tokens wanted."
    return [short, *corpus.warnings]


def data_warnings(plan: Plan, tokenizer: Tokenizer) -> list[str]:
    """What an export would say about the user's data. It needs no weights."""
    warnings = []
    if plan.calib_data:
        corpus = _corpus(plan, tokenizer)
        warnings += _corpus_warnings(plan, corpus)
        if plan.verify and not plan.eval_text:
            warnings += held_out_set(plan, corpus, tokenizer).warnings
    if plan.eval_text:
        warnings += _evaluation_text(plan, plan.eval_text, tokenizer).warnings
    return [*dict.fromkeys(warnings + app_preamble(plan, tokenizer)[1])]


def _read_text(plan: Plan, checkpoint: Checkpoint, advance: Advance) -> Corpus:
    return _corpus(plan, checkpoint.tokenizer())


def _corpus(plan: Plan, tokenizer: Tokenizer) -> Corpus:
    sizes = tokenizer, plan.calib_tokens, plan.context
    source = plan.calib_file or plan.calib_task or DEFAULT_TASK
    if not plan.calib_data:
        text = task_text(source, CHARACTERS_PER_TOKEN * (plan.calib_tokens + HELD_OUT_TOKENS))
        return corpus_from_text(text, "task", source, *sizes)
    name, data = load_data(source, CALIBRATION, plan.calib_identity)
    data = plan.preamble.imposed_on(data)
    origin: Origin = "file" if plan.calib_file else "dataset"
    if isinstance(data, str):
        return corpus_from_text(data, origin, name, *sizes)
    return corpus_from_conversations(data, origin, name, *sizes)


def _read_builtin_text(plan: Plan, checkpoint: Checkpoint, advance: Advance) -> Corpus:
    reason = f"{DEFAULT_TASK} could not be downloaded"
    return builtin_corpus.corpus_for(checkpoint.tokenizer(), plan.calib_tokens, plan.context, reason)


def held_out_set(plan: Plan, corpus: Corpus, tokenizer: Tokenizer) -> EvalSet:
    """The part of the calibration text that calibration did not use."""
    if corpus.held_out_conversations:
        return _held_out_conversations(plan, corpus, tokenizer)
    windows = tokenizer.windows(corpus.held_out[: plan.eval_tokens], plan.context)
    return eval_set_of_windows(HELD_OUT.format(corpus.calibration.name), windows, tokenizer)


def _held_out_conversations(plan: Plan, corpus: Corpus, tokenizer: Tokenizer) -> EvalSet:
    name = HELD_OUT.format(corpus.calibration.name)
    sizes = plan.eval_tokens, plan.context
    return eval_set_of(name, corpus.held_out_conversations, tokenizer, *sizes, tokenizer.stop_tokens())


def check_evaluation_text(plan: Plan, checkpoint: Checkpoint) -> EvalSet | None:
    """The user's evaluation text. It is also read before the long stages, so that a faulty one costs no time."""
    if not (source := plan.eval_text):
        return None
    return run_in_fork("tokenizer", lambda: _evaluation_text(plan, source, checkpoint.tokenizer()))


def _evaluation_text(plan: Plan, source: str, tokenizer: Tokenizer) -> EvalSet:
    name, data = load_data(source, EVALUATION, plan.eval_identity)
    return eval_set_of(
        name, plan.preamble.imposed_on(data), tokenizer, plan.eval_tokens, plan.context, tokenizer.stop_tokens()
    )


def app_preamble(plan: Plan, tokenizer: Tokenizer) -> tuple[Preamble, list[str]]:
    """The flags' parts, or else those that all of the user's conversations share. Also returns warnings."""
    sources = ((plan.calib_data, CALIBRATION, plan.calib_identity), (plan.eval_text, EVALUATION, plan.eval_identity))
    read = [load_data(source, what, identity)[1] for source, what, identity in sources if source]
    preamble = plan.preamble.over(
        Preamble.shared_by([one for data in read if not isinstance(data, str) for one in data])
    )
    if not preamble.parts:
        return Preamble(), []
    trial = preamble.asking("Hi").model_copy(update={"place": f"The {' and '.join(preamble.parts)}"})
    if (count := len(render(tokenizer, trial, open_turn=True))) >= plan.longest_prompt:
        raise InputError(
            f"With the {' and '.join(preamble.parts)}, the shortest prompt has {count} tokens, and only "
            f"{plan.longest_prompt} fit. Shorten them, or use a longer --context."
        )
    return preamble, template_warnings(tokenizer, [trial])


def questions_to_answer(plan: Plan, corpus: Corpus, tokenizer: Tokenizer) -> list[Question]:
    """For `--min-exact`: of the conversations that quality is measured on."""
    name: str = corpus.calibration.name
    data: Data = corpus.held_out_conversations or ""
    if plan.eval_text:
        name, data = load_data(plan.eval_text, EVALUATION, plan.eval_identity)
    sizes = plan.context, tokenizer.stop_tokens(), plan.eval_tokens
    return questions_of(plan.preamble.imposed_on(data), name, tokenizer, *sizes)
