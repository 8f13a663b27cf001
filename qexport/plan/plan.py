"""A checked, frozen description of one export, and the identities under which its stages are cached."""

import secrets
from typing import Literal

from pydantic import Field

from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.source import Adapter, Source
from qexport.data.preamble import Preamble
from qexport.data.reading import hub_data, public_name
from qexport.host.cache import digest
from qexport.host.versions import code_identity, compiler_identity
from qexport.plan.estimates import Estimates
from qexport.plan.memory_needs import Workload, fits_rotation
from qexport.plan.speed import Speed, rates_of
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.target import Target

UNUSED = ("out", "force", "estimates", "speed", "notes", "warnings")  # by a fingerprint

# Of a measured mix: the lowest KL in `max_size`, the fastest step under `max_kl`, or the default's balance.
Aim = Literal["size", "kl", "balance"]


class BundlePlan(Target):
    """What the second half needs to know, wherever the quantized model comes from."""

    command: str = "export"
    model: str  # a Hub id or an absolute path
    architecture: Architecture
    htp: int
    recipe: str
    recipe_details: Recipe  # with the chip's choices filled in
    kv_bits: int
    runtime: str | None
    verify: bool
    max_size: int | None = None  # bytes of all that goes to the device
    out: str
    force: bool
    estimates: Estimates
    speed: Speed
    notes: list[str]
    warnings: list[str]

    @property
    def workload(self) -> Workload:
        return Workload.of_compiling(self.context, self.verify)


class CompilePlan(BundlePlan):
    model_identity: str  # of the folder as it was planned

    def fingerprint(self) -> str:
        """Equal for two plans whose bundles would be the same."""
        return digest(compiler_identity(), self.model_dump(exclude={*UNUSED, "model"}))


class Plan(BundlePlan):
    """Of an export. For its first half alone, the target is what a mix and the estimates go by."""

    revision: str | None
    adapter: Adapter | None
    adapts_tables: bool = False
    shards_asked: int | None = Field(None, exclude=True)
    aim: Aim | None = None  # until the export has measured the model for it, the recipe's details stand in
    calib_file: str | None
    calib_task: str | None  # an lm-eval task or a Hub data set; with neither, the default text
    calib_tokens: int
    eval_text: str | None  # a file, a folder or a Hub data set
    # Of the data as it was planned: a digest of its content or, if the Hub told it, a data set's commit.
    calib_identity: str | None = None
    eval_identity: str | None = None
    eval_tokens: int
    images: str | None = None  # a folder
    picture_identity: list[str] = []
    processor_identity: str | None = None
    max_kl: float
    device: str = "cpu"
    max_perplexity: float | None = None
    min_exact: float | None = None
    preamble: Preamble = Field(Preamble(), exclude=True, repr=False)  # as the flags give it
    model_notes: list[str] = []  # those of the notes that hold for any chip

    @property
    def compiles(self) -> bool:
        return self.command != "quantize"

    @property
    def chooses_mix(self) -> bool:
        return self.aim is not None

    @property
    def fits_rotation(self) -> bool:
        return fits_rotation(self.architecture, self.recipe_details, self.chooses_mix)

    @property
    def source(self) -> Source:
        return Source(location=self.model, revision=self.revision)

    @property
    def workload(self) -> Workload:
        sizes = self.context, self.calib_tokens, self.eval_tokens
        tries_sizes = self.chooses_mix and self.max_size is not None
        return Workload(*sizes, self.verify, self.chooses_mix, self.adapts_tables, self.compiles, tries_sizes)

    @property
    def calib_data(self) -> str | None:
        """The user's file, folder or Hub data set; None for an lm-eval task."""
        return self.calib_file or (self.calib_task if hub_data(self.calib_task or "") else None)

    @property
    def has_users_data(self) -> bool:
        return bool(self.calib_data or self.eval_text or self.preamble.parts)

    def weights_identity(self) -> str:
        """Stands for the checkpoint and the adapter. It reads all files of local ones."""
        return digest(self.source.identity(), self.adapter and self.adapter.identity())

    def text_identity(self) -> str:
        """Stands for the calibration text, given the model."""
        preamble = self.calib_data and self.preamble.identity  # which conversations are given
        pictures = self.picture_identity, self.processor_identity
        return digest(self.calib_identity, self.calib_task, self.calib_tokens, self.context, preamble, pictures)

    def recipe_identity(self) -> str:
        """Stands for the parts of the recipe that decide the integers and encodings."""
        details = self.recipe_details.model_dump(exclude={"name", "description", "weight_sharing"})
        if self.aim == "balance":
            return digest(details, dict(rates_of(self.soc)))
        return digest(None if self.aim else details)

    def quantization_identity(self, weights_identity: str) -> str:
        """Equal for plans that share their integers and encodings, whatever their chips and modes."""
        return digest(weights_identity, self.text_identity(), self.recipe_identity(), self.device)

    def evaluation_identity(self) -> str:
        hub_name = self.eval_text if hub_data(self.eval_text or "") else None
        return digest(self.eval_text and self.eval_identity, hub_name, self.eval_tokens)

    def fingerprint(self, weights_identity: str) -> str:
        """Equal for two plans whose bundles would be the same."""
        unused = {*UNUSED, "model_notes", "calib_file", "eval_text", "images"}
        names = [name and public_name(name) for name in (self.calib_file, self.eval_text)]
        sources = ((self.calib_task, self.calib_identity), (self.eval_text, self.eval_identity))
        # A data set whose commit is unknown may have changed, so no other plan is taken to be equal.
        unknown = any(hub_data(name or "") and not commit for name, commit in sources) and secrets.token_hex()
        code = compiler_identity() if self.compiles else code_identity()
        return digest(code, self.model_dump(exclude=unused), weights_identity, names, unknown, self.preamble.identity)
