"""`manifest.json`: what a quantized model or a bundle is, how it was made and what was checked."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationError

from qexport.bundle.answer_report import AnswerShares
from qexport.bundle.verification import Verification
from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.source import Adapter, Source
from qexport.checkpoints.vision import PictureFormat
from qexport.data.records import Calibration
from qexport.errors import InputError
from qexport.files.schema import Record, is_none, problems
from qexport.files.textfile import read_text
from qexport.host.redaction import last_name
from qexport.htp.records import Compilation
from qexport.plan.speed import Speed
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.records import ENCODER, EVICTOR, PROGRAM, TOKEN_TABLE, RunnerSetup
from qexport.runners.target import Target

FORMAT_VERSION = 1
MAX_MANIFEST_CHARACTERS = 1024 * 1024
MANIFEST, QUANTIZED, README = "manifest.json", "quantized.safetensors", "README.md"
QUANTIZED_ENCODER, TEMPLATES = "encoder.safetensors", "templates.json"
RECIPE = "recipe.yaml"  # only where the export chose it


def _inside_bundle(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name or "\\" in name:
        raise ValueError("must be a path inside the bundle")
    return name


class ModelRecord(Source):
    """A local model or adapter has its last name as its location. Earlier releases wrote its absolute path."""

    adapter: Adapter | None
    weights_identity: str  # covers the adapter too
    architecture: Architecture


class QuantizedSettings(Record):
    soc: str  # whose defaults the recipe has
    context: int
    kv_bits: int

    @property
    def longest_prompt(self) -> int:
        return self.context - 1


class ExportSettings(Target):
    htp: int
    kv_bits: int
    runtime: str | None
    graph_revision: int | None = None  # only in bundles that keep no templates, for `qexport.upgrade`


class Answer(Record):
    prompt: str
    float_answer: str
    quantized_answer: str
    float_cut: bool = False  # it reached the limit of tokens before its end
    quantized_cut: bool = False


class Quality(Record):
    text: str
    backend: str
    tokens: int
    float_perplexity: float
    perplexity: float
    perplexity_change: float  # 0.05 is +5%
    perplexity_change_error: float  # one standard error
    kl: float
    kl_by_position: list[float]  # the mean over each 512 positions of the context
    top1_agreement: float
    answers: list[Answer] = []
    loops: bool = False  # a quantized answer repeats itself, and the float one does not


class PictureQuality(Record):
    """On the float model's answers about pictures."""

    pictures: int
    tokens: int
    kl: float
    top1_agreement: float


class Pictures(Record):
    format: PictureFormat
    calibration: int  # how many
    quality: PictureQuality | None
    compilation: Compilation | None = None  # of a bundle's encoder


class ChosenMix(Record):
    aim: str
    predicted_kl: float


class Tuning(Record):
    tokens: int
    kl_before: float  # on text that it did not tune on
    kl_after: float
    changed_codes: int = 0  # only a GPU moves them

    @property
    def kept(self) -> bool:
        return self.kl_after < self.kl_before


class FileRecord(Record):
    bytes: int
    sha256: str


class _Described(Record):
    """What both kinds of folder say."""

    format_version: int = FORMAT_VERSION
    kind: Literal["quantized", "bundle"] = "bundle"
    versions: dict[str, str]
    model: ModelRecord
    recipe: Recipe
    mix: ChosenMix | None = None  # with `--recipe auto`
    calibration: Calibration
    tuning: Tuning | None = None  # of a model that release 0.2.0 tuned
    device: str = "cpu"  # that quantized the model
    quality: Quality | None
    answers: AnswerShares | None = None  # with `--min-exact`
    pictures: Pictures | None = Field(None, exclude_if=is_none)  # with `--images`
    notes: list[str] = []  # the plan's
    warnings: list[str]
    seconds: dict[str, float]  # of each stage that was not cached
    fingerprint: str
    batch: str | None = None  # the name of the batch file whose job wrote the folder
    checksum: str | None = None  # of the other keys, by which a batch knows a manifest that was edited
    files: dict[Annotated[str, AfterValidator(_inside_bundle)], FileRecord] = {}

    @property
    def model_bytes(self) -> int:
        """Of the compiled model, or else of the quantized one; with its encoder and its token table."""
        names = (PROGRAM, ENCODER, TOKEN_TABLE) if self.kind == "bundle" else (QUANTIZED, QUANTIZED_ENCODER)
        return sum(self.files[name].bytes for name in names if name in self.files)

    @property
    def tokenizer_files(self) -> list[str]:
        others = PROGRAM, EVICTOR, ENCODER, TOKEN_TABLE, QUANTIZED, QUANTIZED_ENCODER, TEMPLATES, README, RECIPE
        return [name for name in self.files if name not in others and not name.startswith("app/")]


class QuantizedManifest(_Described):
    kind: Literal["quantized"] = "quantized"
    settings: QuantizedSettings
    stop_tokens: list[int]

    def quantized(self) -> "QuantizedManifest":
        return self.model_copy(update={"batch": None, "checksum": None, "files": {}})


class Manifest(_Described):
    kind: Literal["bundle"] = "bundle"
    settings: ExportSettings
    runner: RunnerSetup
    compilation: Compilation
    verification: Verification | None
    speed: Speed | None = None  # bundles of qexport 0.1 have none
    about_the_model: list[str] = []  # those of the notes and warnings that hold for any chip

    @property
    def stop_tokens(self) -> list[int]:
        return self.runner.stop_tokens

    def quantized(self) -> QuantizedManifest:
        """That of the quantized model inside, without the files."""
        remarks = {
            key: [text for text in getattr(self, key) if text in self.about_the_model] for key in ("notes", "warnings")
        }
        model = self.model.model_dump()
        for source in filter(None, (model, model["adapter"])):  # an earlier release may have written whole paths
            source["location"] = last_name(source["location"])
        own = {"kind": "quantized", "model": model, "settings": dict(self.settings), "stop_tokens": self.stop_tokens}
        return QuantizedManifest.model_validate(dict(self) | remarks | own).quantized()


AnyManifest = QuantizedManifest | Manifest


def read_manifest(folder: Path) -> Manifest:
    manifest = read_any_manifest(folder)
    if not isinstance(manifest, Manifest):
        raise InputError(f"{folder} is a quantized model, and has no {PROGRAM}. Make a bundle with `qexport compile`.")
    return manifest


def read_any_manifest(folder: Path) -> AnyManifest:
    file = folder / MANIFEST
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. Give a folder that qexport wrote.")
    try:
        content = json.loads(read_text(file, "manifest", MAX_MANIFEST_CHARACTERS))
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{file} has format {version}, and this qexport reads up to {FORMAT_VERSION}. "
                f"It needs qexport {content['versions']['qexport']} or later."
            )
        # A recipe refuses unknown keys in a user's file. Here they come from a later release.
        kind = QuantizedManifest if content.get("kind") == "quantized" else Manifest
        return kind.model_validate(content, extra="ignore")
    except ValidationError as error:
        raise InputError(f"{file} is damaged: {next(problems(error))[1]} Export the bundle again.") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{file} is not a qexport manifest ({error!r}). Export the bundle again.") from error
