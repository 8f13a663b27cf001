"""How a model answers the user's own conversations, and the gates on that."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError

from qexport.errors import GateError, InputError
from qexport.files.schema import Record, Settings, as_share, problems


class AnswerShares(Record):
    """Without any text, so a manifest can keep them."""

    count: int  # of the assistant's turns that were answered
    exact: float  # the share that equals the data's own answer
    tool_calls: float | None  # of the turns in which the data calls tools, the share with the same calls
    float_exact: float
    same_as_float: float


class _Example(Record):
    place: str
    request: str
    expected: str
    answer: str


class AnswerExample(_Example):
    float_answer: str


class Changed(_Example):
    baseline_answer: str


class Answers(AnswerShares):
    examples: list[AnswerExample]

    @property
    def shares(self) -> AnswerShares:
        return AnswerShares.model_validate(dict(self))


class Baseline(Record):
    """An earlier release on the same data. The answers' fields are left empty for plain text."""

    perplexity: float
    exact: float | None = None
    tool_calls: float | None = None
    better: list[Changed] = []  # right now, and wrong then
    worse: list[Changed] = []


class Gates(Settings):
    """Unlike KL, these do not take the float model on trust: a broken adapter fails them."""

    max_perplexity: float | None = Field(None, ge=1)
    min_exact: Annotated[float, Field(ge=0, le=1), BeforeValidator(as_share)] | None = None

    @classmethod
    def checked(cls, **limits: Any) -> Self:
        try:
            return cls(**limits)
        except ValidationError as error:
            raise InputError(next(problems(error))[1]) from error

    def check(self, text: str, perplexity: float, float_perplexity: float, answers: AnswerShares | None) -> None:
        if self.max_perplexity is not None and not perplexity <= self.max_perplexity:
            raise GateError(
                f"The perplexity on {text} is {perplexity:.4g}, and --max-perplexity is {self.max_perplexity:g}. "
                + _blame(float_perplexity <= self.max_perplexity, f"{float_perplexity:.4g}"),
                figures={
                    "max_perplexity": self.max_perplexity,
                    "perplexity": perplexity,
                    "float_perplexity": float_perplexity,
                },
            )
        if self.min_exact is not None and answers and answers.exact < self.min_exact:
            raise GateError(
                f"Of {answers.count} answers, {answers.exact:.1%} equal those of the data, and --min-exact is "
                f"{self.min_exact:g}. {_blame(answers.float_exact >= self.min_exact, f'{answers.float_exact:.1%}')}",
                figures={"min_exact": self.min_exact, **AnswerShares.model_validate(dict(answers)).model_dump()},
            )


def _blame(float_passes: bool, figure: str) -> str:
    if float_passes:
        return f"The float model has {figure}, so quantization is the cause. Use a recipe with more bits."
    return f"The float model has {figure} too, so check the checkpoint, the adapter and the system prompt."
