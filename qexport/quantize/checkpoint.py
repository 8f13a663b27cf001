"""The checkpoint of one export: fetched once, and loaded anew by each stage that needs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qexport.checkpoints.adapters import vocabulary_with
from qexport.checkpoints.loading import load_config, load_model, load_whole
from qexport.checkpoints.reference import reference_model
from qexport.checkpoints.source import Adapter, Source
from qexport.checkpoints.weights import check_forms_agree
from qexport.errors import QexportError
from qexport.files.change_detection import Stamps
from qexport.host.stages import Stages
from qexport.models.sections import Decoder
from qexport.plan.plan import Plan
from qexport.tokenizer.loading import load_tokenizer
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.float_check import check_parity

NEWEST_TOKENS = 8  # how many of the tokenizer's last ids the float check uses: a fine-tune adds its tokens there


@dataclass(frozen=True)
class Checkpoint:
    identity: str  # of the weights, with the adapter
    local: Source  # both are on disk, so that no later stage asks the network
    adapter: Adapter | None
    vocabulary: int
    stamps: Stamps  # from before the files were hashed

    def check_unchanged(self) -> None:
        """Weights are read from disk as they are used, so call this before storing anything computed from them."""
        self.stamps.check()
        if new := set(_files(self.local, self.adapter)) - self.stamps.files.keys():
            raise QexportError(f"{min(new)} appeared during the export. Run it again once the checkpoint is saved.")

    def tokenizer(self) -> Tokenizer:
        self.check_unchanged()
        tokenizer = load_tokenizer(self.local, self.adapter)
        self.check_unchanged()
        tokenizer.check_fits(self.vocabulary)
        return tokenizer

    def float_model(self) -> Any:
        self.check_unchanged()
        return load_model(self.local, self.adapter)

    def whole_model(self) -> tuple[Any, Any]:
        """A vision model, and the language model inside it."""
        self.check_unchanged()
        return load_whole(self.local, self.adapter)

    def check(self, decoder: Decoder, section: Callable[..., Any]) -> None:
        """The float check, of sections that are made from this checkpoint."""
        ids = sorted(token for token in self.tokenizer().inner.get_vocab().values() if token < self.vocabulary)
        try:
            check_parity(decoder, section, partial(reference_model, self.local, self.adapter), ids[-NEWEST_TOKENS:])
        finally:
            self.check_unchanged()  # a new save is the better explanation of a failure


def fetch_checkpoint(stages: Stages, plan: Plan) -> Checkpoint:
    return stages.run("Fetch the checkpoint", lambda advance: open_checkpoint(plan))


def open_checkpoint(plan: Plan) -> Checkpoint:
    local = plan.source.downloaded()
    adapter = Adapter(**dict(plan.adapter)).downloaded() if plan.adapter else None
    stamps = Stamps.of(_files(local, adapter))
    check_forms_agree(local)
    if adapter:
        check_forms_agree(adapter)
    vocabulary = load_config(local).get_text_config().vocab_size
    if adapter:
        vocabulary = vocabulary_with(adapter, vocabulary)
    checkpoint = Checkpoint(plan.weights_identity(), local, adapter, vocabulary, stamps)
    checkpoint.tokenizer()  # so that one that does not fit is refused before the long stages
    return checkpoint


def _files(local: Source, adapter: Adapter | None) -> list[Path]:
    return local.files() + (adapter.files() if adapter else [])
