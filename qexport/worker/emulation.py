"""The worker's side of running a stored bundle on the emulator."""

from torch import Tensor

from qexport import upgrade
from qexport.bundle.manifest import PROGRAM, QUANTIZED, QUANTIZED_ENCODER
from qexport.bundle.stored import StoredBundle
from qexport.bundle.verification import Verification
from qexport.errors import QexportError
from qexport.events import Listener, ignore
from qexport.host import sdk
from qexport.host.memory import allowed_memory
from qexport.host.stages import Stages
from qexport.htp.template import Templates
from qexport.inference.session import RunnerSession
from qexport.plan.memory_needs import WORKER_BYTES
from qexport.quantized.model import QuantizedModel
from qexport.runners.records import ENCODER
from qexport.runners.releases import version_tuple
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.compilation import Compiler
from qexport.verify.emulator_check import probe_tokens
from qexport.verify.encoder_check import emulated_rows
from qexport.verify.lowering import Program
from qexport.verify.picture_files import Eyes


def verify(bundle: StoredBundle, listener: Listener) -> Verification:
    stages = Stages(listener, allowed_memory() - WORKER_BYTES)
    compiler, program = _opened(stages, bundle)
    tokens = stages.aside("tokenizer", lambda: probe_tokens(Tokenizer(bundle.path), compiler.target.context))
    return compiler.verify(program, tokens)


def emulator_session(bundle: StoredBundle, evicts: bool = False) -> RunnerSession:
    compiler, program = _opened(Stages(ignore, forks=False), bundle)
    return compiler.evicting_session(program) if evicts else compiler.emulator_session(program)


def encoded(bundle: StoredBundle, pixels: list[Tensor]) -> list[Tensor]:
    sdk.activate()
    return emulated_rows(bundle.path / ENCODER, QuantizedModel(bundle.path / QUANTIZED_ENCODER), pixels)


def _opened(stages: Stages, bundle: StoredBundle) -> tuple[Compiler, Program]:
    manifest = bundle.manifest
    compiled_by, installed = manifest.versions["qnn"], sdk.qnn_version()
    if version_tuple(installed) < version_tuple(compiled_by):
        raise QexportError(
            f"QNN {compiled_by} compiled this bundle, and the QNN {installed} in use here refuses a newer file. "
            "Upgrade onnxruntime-qnn, or point QNN_SDK_ROOT at a newer SDK."
        )

    def read() -> tuple[QuantizedModel, Templates]:
        sdk.activate()
        model = upgrade.open_model(bundle.path / QUANTIZED)
        return model, upgrade.templates_in(bundle.path, manifest, model)

    model, templates = stages.aside("reading", read)
    target, architecture = manifest.settings.only_target(), manifest.model.architecture
    eyes = Eyes.of(bundle.path / QUANTIZED_ENCODER, manifest.pictures.format) if manifest.pictures else None
    compiler = Compiler(stages, model, target, manifest.stop_tokens, architecture, manifest.recipe, eyes)
    return compiler, Program.stored(bundle.path / PROGRAM, templates)
