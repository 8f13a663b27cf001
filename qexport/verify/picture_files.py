"""The tasks that compile and check a vision model's two further files."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from qexport.bundle.verification import EncoderRun
from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.vision import PictureFormat
from qexport.events import Advance
from qexport.host import sdk
from qexport.host.cache import Entry, file_sha256
from qexport.host.stages import Pending, Stages
from qexport.htp.compile_options import CompileOptions
from qexport.htp.contract import check_contract
from qexport.htp.encoder_interface import EncoderInterface
from qexport.htp.lower import compile_shard, link
from qexport.htp.passes import templates_of
from qexport.htp.records import Compilation
from qexport.htp.token_table import check_token_table, write_token_table
from qexport.plan import memory_needs
from qexport.quantized.encodings import QuantizedWeight
from qexport.quantized.model import TABLE, QuantizedModel
from qexport.quantized.simulation import Simulation
from qexport.runners.records import ENCODER, TOKEN_TABLE
from qexport.runners.target import Target
from qexport.verify.encoder_check import check_encoder, probe_pixels


class Eyes(NamedTuple):
    """A quantized image encoder, and how it takes pictures."""

    encoder: QuantizedModel
    format: PictureFormat
    key: str  # stands for its content

    @classmethod
    def of(cls, file: Path, form: PictureFormat) -> "Eyes":
        return cls(QuantizedModel(file), form, file_sha256(file))

    def probe_rows(self) -> Tensor:
        """Unrounded, which is quicker and serves the decoder's check as well."""
        return Simulation(self.encoder).unrounded().see([probe_pixels(self.format)])[0]


@dataclass(frozen=True)
class PictureFiles:
    stages: Stages
    eyes: Eyes
    decoder: QuantizedModel
    target: Target
    architecture: Architecture

    def compiling(self, name: str, key: str) -> Pending[Compilation]:
        """Both files, into one entry."""
        entry = self.stages.entry("compiled", key, ENCODER, self.eyes.key, self.target.soc, self.target.file_methods)

        def work(advance: Advance) -> Compilation:
            sdk.activate()
            with entry.writing(TOKEN_TABLE) as path:
                write_token_table(self._table, self.target.file_methods, path)
            with entry.writing(ENCODER) as path:
                compilation = self._write_encoder(path)
                self._check_contracts(path, entry.folder / TOKEN_TABLE)
            return compilation

        size = memory_needs.encoder_bytes(self.architecture)
        return self.stages.pending(name, entry, Compilation, work, ENCODER, memory=size)

    def checking(self, name: str, entry: Entry, folder: Path, after: list[Pending[Compilation]]) -> Pending[EncoderRun]:
        def work(advance: Advance) -> EncoderRun:
            sdk.activate()
            if not after:  # compiling checks that too
                self._check_contracts(folder / ENCODER, folder / TOKEN_TABLE)
            return check_encoder(folder / ENCODER, self.eyes.encoder, self.eyes.format)

        size = memory_needs.encoder_bytes(self.architecture)
        return self.stages.pending(name, entry, EncoderRun, work, after=after, memory=size)

    @property
    def _table(self) -> QuantizedWeight:
        return self.decoder.section("embedding").weights[TABLE]

    def _write_encoder(self, path: Path) -> Compilation:
        interface, context = EncoderInterface.of(self.eyes.encoder), path.with_name(f"{path.name}.context")
        options = CompileOptions(self.target.soc, (len(interface.model.wiring.layers),), False, False)
        shard = compile_shard(interface, templates_of(interface.model, interface.methods[0]), options, 0, context)
        try:
            return link({context: shard}, interface, options, path)
        finally:
            context.unlink()

    def _check_contracts(self, encoder: Path, table: Path) -> None:
        check_contract(encoder, EncoderInterface.of(self.eyes.encoder), 1)
        check_token_table(table, self._table, self.target.file_methods)
