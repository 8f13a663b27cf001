"""The worker's side of a dry run: the user's data in the model's tokens. It downloads no weights."""

import functools
from typing import TypeVar

from qexport.checkpoints import hub
from qexport.checkpoints.contents import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from qexport.checkpoints.source import Source
from qexport.errors import QexportError
from qexport.plan.plan import Plan
from qexport.quantize.text_stage import data_warnings
from qexport.tokenizer.loading import load_tokenizer
from qexport.tokenizer.tokenizer import Tokenizer

AnySource = TypeVar("AnySource", bound=Source)


def check_data(plans: list[Plan]) -> list[list[str]]:
    tokenizer_of = functools.lru_cache(maxsize=1)(_tokenizer)

    def warnings_of(plan: Plan) -> list[str]:
        try:
            return data_warnings(plan, tokenizer_of(plan.source, plan.adapter))
        except QexportError as error:
            return [f"The export would fail. {error}"]

    return [warnings_of(plan) if plan.has_users_data else [] for plan in plans]


def _tokenizer(model: Source, adapter: Source | None) -> Tokenizer:
    return load_tokenizer(_without_weights(model), adapter and _without_weights(adapter))


def _without_weights(source: AnySource) -> AnySource:
    if source.revision is None:
        return source
    patterns = [CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES]
    folder = hub.download(source.location, source.revision, patterns)
    return source.model_copy(update={"location": str(folder), "revision": None})
