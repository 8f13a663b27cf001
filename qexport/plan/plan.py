"""A checked, frozen description of one export, and the identities under which its stages are cached."""

import re
from pathlib import Path

from qexport import runner
from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.source import Adapter, Source
from qexport.files.data import hub_data, read_data
from qexport.host.cache import digest
from qexport.host.versions import code_identity
from qexport.plan.estimates import Estimates
from qexport.plan.memory import Workload
from qexport.plan.speed import Speed
from qexport.quant_recipes.recipe import Recipe


class Plan(runner.Target):
    model: str  # a Hub id or an absolute path
    revision: str | None
    adapter: Adapter | None
    architecture: Architecture
    htp: int
    recipe: str
    recipe_details: Recipe  # with the chip's choices filled in
    chooses_mix: bool = False  # `--recipe auto`: until the export has measured the model, the details stand in
    kv_bits: int
    runtime: str | None
    calib_file: str | None
    calib_task: str | None  # an lm-eval task or a Hub data set; with neither, the default text
    calib_tokens: int
    eval_text: str | None  # a file or a Hub data set
    eval_tokens: int
    verify: bool
    max_kl: float
    max_size: int | None = None  # bytes of all that goes to the device
    tune: int | None = None  # tokens to distil on
    device: str = "cpu"
    out: str
    force: bool
    estimates: Estimates
    speed: Speed
    notes: list[str]
    warnings: list[str]

    @property
    def source(self) -> Source:
        return Source(location=self.model, revision=self.revision)

    @property
    def label(self) -> str:
        """A readable name for the bundle's folder."""
        name = f"{Path(self.model).name}-{self.soc}-{self.recipe}-{self.kind}"
        return re.sub(r"[^\w.]+", "-", name).strip("-.")

    @property
    def workload(self) -> Workload:
        sizes = self.context, self.calib_tokens, self.eval_tokens
        return Workload(*sizes, self.verify, self.chooses_mix, self.tune, self.adapter is not None)

    def weights_identity(self) -> str:
        """Stands for the checkpoint and the adapter. It reads all files of local ones."""
        return digest(self.source.identity(), self.adapter and self.adapter.identity())

    def text_identity(self) -> str:
        """Stands for the calibration text, given the model."""
        text = self.calib_file and _content(self.calib_file, "calibration text")
        return digest(text, self.calib_task, self.calib_tokens, self.context)

    def recipe_identity(self) -> str:
        """Stands for the parts of the recipe that decide the integers and encodings."""
        details = self.recipe_details.model_dump(exclude={"name", "description", "weight_sharing"})
        return digest(None if self.chooses_mix else details)

    def quantization_identity(self, weights_identity: str) -> str:
        """Equal for plans that share their integers and encodings, whatever their chips and modes."""
        return digest(weights_identity, self.text_identity(), self.recipe_identity(), self.device)

    def evaluation_identity(self) -> str:
        text = self.eval_text and _content(self.eval_text, "evaluation text")
        return digest(text, self.eval_tokens)

    def fingerprint(self, weights_identity: str) -> str:
        """Equal for two plans whose bundles would be the same."""
        settings = self.model_dump(exclude={"out", "force", "estimates", "speed", "notes", "warnings"})
        return digest(code_identity(), settings, weights_identity, self.text_identity(), self.evaluation_identity())


def _content(name: str, what: str) -> object:
    """What is read from a file, however it was saved. A Hub data set is known here only by its name."""
    if hub_data(name):
        return name
    data = read_data(Path(name), what)
    return Path(name).name, data if isinstance(data, str) else [item.model_dump() for item in data]
