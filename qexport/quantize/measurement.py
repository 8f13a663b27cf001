"""The quality report and its gate."""

from functools import partial

from qexport.bundle.answer_report import AnswerShares
from qexport.bundle.manifest import QUANTIZED, Quality
from qexport.checkpoints.placement import placed
from qexport.data.calibration import Corpus
from qexport.data.eval_set import EvalSet
from qexport.events import Advance
from qexport.files.schema import Record
from qexport.host.cache import Entry
from qexport.host.isolation import keep_freed_memory
from qexport.host.snapshots import Snapshots
from qexport.host.stages import Pending, Stages
from qexport.inference.session import FloatSession
from qexport.plan.memory_needs import report_bytes
from qexport.plan.plan import Plan
from qexport.quant_recipes.socs import find_soc
from qexport.quantize.checkpoint import Checkpoint
from qexport.quantize.text_stage import check_evaluation_text, held_out_set
from qexport.quantized.model import QuantizedModel, read_header
from qexport.quantized.simulation import Simulation
from qexport.verify import quality
from qexport.verify.advice import advice
from qexport.verify.answers import Question, answered, report, writer_of


class Measurement(Record):
    quality: Quality
    warnings: list[str]  # about the text


def measuring(
    stages: Stages, plan: Plan, checkpoint: Checkpoint, quantized: Entry, corpus: Corpus
) -> Pending[Measurement]:
    given = check_evaluation_text(plan, checkpoint)
    entry = stages.entry("quality", quantized.key, plan.eval_tokens, given or corpus.model_dump(exclude={"windows"}))
    work, size = (
        partial(_measure, plan, checkpoint, quantized, corpus, given, Snapshots(entry, checkpoint.check_unchanged)),
        report_bytes(plan.architecture, plan.workload),
    )
    return stages.pending("Measure quality", entry, Measurement, work, device=plan.device, memory=size, fills_gaps=True)


def _measure(
    plan: Plan,
    checkpoint: Checkpoint,
    quantized: Entry,
    corpus: Corpus,
    given: EvalSet | None,
    snapshots: Snapshots,
    advance: Advance,
) -> Measurement:
    keep_freed_memory()
    tokenizer = checkpoint.tokenizer()
    reference = FloatSession(placed(checkpoint.float_model(), plan.device), plan.context, plan.device)
    simulation = Simulation(QuantizedModel(quantized.folder / QUANTIZED), plan.device)
    unseen = given or held_out_set(plan, corpus, tokenizer)
    measured = quality.compare_simulation(reference, simulation, unseen.passages, unseen.name, advance, snapshots)
    answered = quality.with_answers(measured, reference, simulation, tokenizer, unseen.prompts)
    checkpoint.check_unchanged()
    snapshots.discard()
    return Measurement(quality=answered, warnings=unseen.warnings)


def judge_quality(plan: Plan, quantized: Entry, measured: Quality) -> None:
    advise = partial(advice, read_header(quantized.folder / QUANTIZED), plan.recipe_details, find_soc(plan.soc))
    quality.judge(measured, plan.max_kl, advise)


def answering(
    stages: Stages, plan: Plan, checkpoint: Checkpoint, quantized: Entry, questions: list[Question]
) -> Pending[AnswerShares]:
    entry, size = stages.entry("answers", quantized.key, questions), report_bytes(plan.architecture, plan.workload)
    work = partial(_answer, plan, checkpoint, quantized, questions)
    name = "Answer the conversations"
    return stages.pending(name, entry, AnswerShares, work, device=plan.device, memory=size, fills_gaps=True)


def _answer(
    plan: Plan, checkpoint: Checkpoint, quantized: Entry, questions: list[Question], advance: Advance
) -> AnswerShares:
    tokenizer = checkpoint.tokenizer()
    models = (
        Simulation(QuantizedModel(quantized.folder / QUANTIZED), plan.device).resident(),
        FloatSession(placed(checkpoint.float_model(), plan.device), plan.context, plan.device),
    )
    texts = [answered(questions, writer_of(model, tokenizer.stop_tokens()), tokenizer, advance) for model in models]
    checkpoint.check_unchanged()
    return report(questions, *texts).shares
