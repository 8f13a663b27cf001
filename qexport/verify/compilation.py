"""The one path from a quantized model to a compiled, checked file. Each method, shard and check is a task."""

import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from qexport.bundle.manifest import PROGRAM
from qexport.bundle.verification import EmulatorRun, EncoderRun, EvictorRun, StateRun, Verification
from qexport.checkpoints.architecture import Architecture
from qexport.events import Advance
from qexport.host import sdk
from qexport.host.cache import Entry, digest
from qexport.host.isolation import keep_freed_memory, release_memory
from qexport.host.snapshots import Snapshots
from qexport.host.stages import Done, Pending, Stages
from qexport.host.tasks import Task, needed_for
from qexport.host.versions import compiler_identity
from qexport.htp.call_shapes import Method, Sinks
from qexport.htp.contract import check_contract
from qexport.htp.emulator import Emulator
from qexport.htp.evictor import QNN_CALLS, EvictorInterface, write_evictor
from qexport.htp.interface import Interface
from qexport.htp.lower import compile_shard
from qexport.htp.passes import templates_of
from qexport.htp.records import Compilation
from qexport.htp.template import Templates
from qexport.htp.token_table import TokenTable
from qexport.inference.eviction import EvictingSession
from qexport.inference.session import RunnerSession
from qexport.plan import memory_needs
from qexport.plan.emulator_runs import Check, checks_of
from qexport.quant_recipes.recipe import Recipe
from qexport.quantized.model import QuantizedModel
from qexport.runners.records import ENCODER, EVICTOR, TOKEN_TABLE
from qexport.runners.target import Target
from qexport.verify.comparison import read_ahead
from qexport.verify.emulator_check import emulator_for, excerpt_layers, interface_of, run_check, verification_of
from qexport.verify.evictor_check import check_evictor
from qexport.verify.lowering import Lowering, Program
from qexport.verify.picture_files import Eyes, PictureFiles
from qexport.verify.shared_weights import check_same_weights
from qexport.verify.state_check import check_state

EARLIER = "earlier.safetensors"
VERIFY = "Verify on the emulator"


@dataclass(frozen=True)
class Compiler:
    stages: Stages
    model: QuantizedModel
    target: Target
    stop_tokens: Sequence[int]
    # These two tell how much memory each task takes.
    architecture: Architecture
    recipe: Recipe
    eyes: Eyes | None = None  # for a runner that sees

    def program(self, model_key: str) -> Program:
        """`model_key` stands for the quantized model's content. Finish the `linking` tasks, or `verify` the result."""
        stages, target, key = self.stages, self.target, digest(compiler_identity(), model_key)
        name, size = f"Compile for {target.soc}", memory_needs.tracing_bytes(self.architecture)
        tracing = {
            method: stages.pending(
                name, stages.entry("traced", key, method), Templates, partial(self._trace, method), memory=size
            )
            for method in target.file_methods
        }

        def templates(methods: Sequence[Method]) -> Templates:
            return Templates.joined(tracing[method].result() for method in methods)

        entry = stages.entry("compiled", key, target.model_dump(exclude={"sinks"}), list(self.stop_tokens))
        program = Program(entry.folder / PROGRAM, entry.key, templates, tracing)
        linking = self._lowering(program, self._interface(), target).linking(name, entry, self._check_contract)
        evicting = [self._evicting(name, key)] if target.sinks else []
        seeing = [self._picture_files().compiling(name, key)] if self.eyes else []
        return program._replace(linking=[linking], evicting=evicting, seeing=seeing)

    def files(self, program: Program) -> dict[str, Path]:
        """By their names in a bundle."""
        seeing = {name: program.picture_folder / name for name in (ENCODER, TOKEN_TABLE) if self.eyes}
        return {PROGRAM: program.file, **seeing} | ({EVICTOR: program.evictor} if self.target.sinks else {})

    def compile(self, program: Program, beside: Sequence[Task] = ()) -> Compilation:
        self.stages.finish([*program.tasks, *beside])
        return program.linking[0].result()

    def verify(self, program: Program, tokens: list[int], beside: Sequence[Task] = ()) -> Verification:
        """`tokens` fill the context. Raises GateError if the file differs from the simulation."""
        with Entry("verifying", program.key).lock:  # another export of the same file would remove our twins
            return self._verify(program, tokens, beside)

    def _verify(self, program: Program, tokens: list[int], beside: Sequence[Task]) -> Verification:
        if not program.linking:  # which checks that too
            self.stages.run("Check the runner's contract", lambda advance: self._check_contract(program.file))
        excerpt = len(excerpt_layers(self.model))
        planned = checks_of(self.target, self.model.weights, excerpt, self.architecture.has_state)
        reading = self._reading(program, tokens)
        twins = [self._twin(check, program) for check in planned]
        checks = [
            self._check(check, program, twin, reading, tokens) for check, twin in zip(planned, twins, strict=True)
        ]
        ties = [
            self._tie(check, program, twin)
            for check, twin in zip(planned, twins, strict=True)
            if twin and check.ties_weights
        ]
        evictions = [self._check_evictor(program, tokens)] if self.target.sinks else []
        has_matrix = any(state.fixed_rows for state in self.model.wiring.states)
        drifts = [self._check_state(program, tokens)] if has_matrix else []
        sights = [self._check_encoder(program)] if self.eyes else []
        # The longest start first: the encoder's check, and then the one with a prefill call.
        slow = [task for task, check in zip(checks, planned, strict=True) if check.own_probes[0].prefill]
        untied = [task for task, check in zip(checks, planned, strict=True) if ties and not check.ties_weights]
        _spare_disk(program, [task for task in needed_for([*slow, *checks, *ties]) if task in twins], untied)
        self.stages.finish([*sights, *program.tasks, *slow, *checks, *ties, *evictions, *drifts, *beside])
        runs, evictor = [check.result() for check in checks], evictions[0].result() if evictions else None
        state, encoder = drifts[0].result() if drifts else None, sights[0].result() if sights else None
        own: list[Pending[Any]] = [*checks, *ties, *evictions, *drifts, *sights]
        for task in () if program.linking else own:
            task.entry.remove()
        return verification_of(runs, self.target, evictor, state, encoder)

    def emulator_session(self, program: Program) -> RunnerSession:
        session = self._decoder_session(program)
        if self.eyes:
            session.look_up = TokenTable(program.picture_folder / TOKEN_TABLE)
        return session

    def _decoder_session(self, program: Program) -> RunnerSession:
        """On the file itself, or on its twin where it shares weights, which the emulator cannot load."""
        sdk.activate()
        interface, twin = self._interface(), self.target.twin()
        shards = 1 if self.target.runner.keeps_cache else len(twin.shards)  # one that keeps its cache stays loaded
        if not self.target.weight_sharing:
            return session_on(program.file, interface, shards)
        entry = Entry("twin", program.key)
        try:
            self.stages.finish([self._lowering(program, interface, twin).linking("Compile the twin", entry)])
            release_memory()
            check_same_weights(program.file, entry.folder / PROGRAM)
            return session_on(entry.folder / PROGRAM, interface, shards)
        finally:
            entry.remove()  # the file is open, and outlives its name

    def evicting_session(self, program: Program) -> EvictingSession:
        plain, interface = self.emulator_session(program), self._evictor_interface()
        evictor = Emulator(program.evictor, interface)
        return EvictingSession(plain.call, self.model, interface.methods, self.target, evictor)

    def _evictor_interface(self) -> EvictorInterface:
        assert self.target.sinks
        return EvictorInterface(model=self.model, methods=self.target.file_methods, sinks=self.target.sinks)

    def _evicting(self, name: str, key: str) -> Pending[Sinks]:
        entry, interface = (
            self.stages.entry("compiled", key, EVICTOR, self.target.model_dump()),
            self._evictor_interface(),
        )

        def work(advance: Advance) -> Sinks:
            sdk.activate()
            with entry.writing(EVICTOR) as path:
                write_evictor(interface, self.target.compile_options, path)
                check_contract(path, interface, QNN_CALLS)
            return interface.sinks

        size = memory_needs.evictor_bytes(self.architecture, self.target)
        return self.stages.pending(name, entry, Sinks, work, EVICTOR, memory=size)

    def _check_evictor(self, program: Program, tokens: list[int]) -> Pending[EvictorRun]:
        def work(advance: Advance) -> EvictorRun:
            sdk.activate()
            check_contract(program.evictor, interface := self._evictor_interface(), QNN_CALLS)
            return check_evictor(program.evictor, interface, tokens)

        entry = self.stages.entry("verified", program.key, EVICTOR, self.target.model_dump(), tokens)
        size = memory_needs.evictor_bytes(self.architecture, self.target)
        return self.stages.pending(VERIFY, entry, EvictorRun, work, after=program.evicting, memory=size)

    def _picture_files(self) -> PictureFiles:
        assert self.eyes
        return PictureFiles(self.stages, self.eyes, self.model, self.target, self.architecture)

    def _check_encoder(self, program: Program) -> Pending[EncoderRun]:
        entry = self.stages.entry("verified", program.key, ENCODER, self.eyes and self.eyes.key)
        return self._picture_files().checking(VERIFY, entry, program.picture_folder, [*program.seeing])

    def _check_state(self, program: Program, tokens: list[int]) -> Pending[StateRun]:
        entry = self.stages.entry("verified", program.key, "state", tokens)

        def work(advance: Advance) -> StateRun:
            sdk.activate()
            return check_state(self.model, self.target, tokens, entry.create())

        size = memory_needs.state_check_bytes(self.architecture, self.target)
        return self.stages.pending(VERIFY, entry, StateRun, work, memory=size)

    def _interface(self) -> Interface:
        return self.target.runner.interface(self.target, self.model, self.stop_tokens)

    def _trace(self, method: Method, advance: Advance) -> Templates:
        sdk.activate()
        return templates_of(self.model, method)

    def _lowering(self, program: Program, interface: Interface, target: Target) -> Lowering:
        return Lowering(self.stages, program, interface, target, self.architecture, self.recipe)

    def _check_contract(self, file: Path) -> None:
        sdk.activate()
        check_contract(file, self._interface(), len(self.target.shards))

    def _twin(self, check: Check, program: Program) -> Pending[Compilation] | None:
        """The twin or the excerpt, if the check runs on one."""
        if check.file == PROGRAM:
            return None
        lowering = self._lowering(program, interface_of(check, self.model), check.target.twin())
        return lowering.linking(VERIFY, self.stages.entry("twin", program.key, check.file, check.methods), scratch=True)

    def _reading(self, program: Program, tokens: list[int]) -> Pending[Done]:
        """Once for all checks."""
        entry = self.stages.entry("verified", program.key, EARLIER, tokens, self.eyes and self.eyes.key)

        def work(advance: Advance) -> Done:
            keep_freed_memory()
            with entry.writing(EARLIER) as path:
                save_file(read_ahead(self.model, tokens, self.eyes.probe_rows() if self.eyes else None), path)
            return Done()

        size = memory_needs.reading_bytes(self.architecture, self.target)
        return self.stages.pending(VERIFY, entry, Done, work, EARLIER, memory=size, scratch=True)

    def _check(
        self,
        check: Check,
        program: Program,
        twin: Pending[Compilation] | None,
        reading: Pending[Done],
        tokens: list[int],
    ) -> Pending[EmulatorRun]:
        entry = self.stages.entry("verified", program.key, check.file, check.methods, tokens)

        def work(advance: Advance) -> EmulatorRun:
            sdk.activate()
            file, snapshots = twin.entry.folder / PROGRAM if twin else program.file, Snapshots(entry)
            try:
                return run_check(check, file, self.model, tokens, load_file(reading.entry.folder / EARLIER), snapshots)
            finally:
                snapshots.discard()
                release_memory()  # the emulator holds several times its file

        after = [*([twin] if twin else program.linking), reading]
        size = memory_needs.check_bytes(self.architecture, self.recipe, check)
        return self.stages.pending(VERIFY, entry, EmulatorRun, work, after=after, memory=size)

    def _tie(self, check: Check, program: Program, twin: Pending[Compilation]) -> Pending[Done]:
        entry = self.stages.entry("verified", program.key, "weights")

        def work(advance: Advance) -> Done:
            sdk.activate()
            prefill_twin = partial(self._prefill_twin, check, program, entry.create())
            check_same_weights(program.file, twin.entry.folder / PROGRAM, prefill_twin)
            return Done()

        after = [twin, *program.tracing.values(), *program.linking]
        size = max(  # it may have to compile a shard
            memory_needs.linking_bytes(self.architecture, self.recipe, self.target),
            *memory_needs.compiler_bytes(self.architecture, self.recipe, self.target.twin(), 1),
        )
        return self.stages.pending(VERIFY, entry, Done, work, after=after, memory=size)

    def _prefill_twin(self, check: Check, program: Program, folder: Path, shard: int) -> bytes:
        methods = check.target.file_methods[-1:]
        interface = interface_of(check._replace(methods=methods), self.model)
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            compile_shard(
                interface, program.templates(methods), check.target.twin().compile_options, shard, Path(file.name)
            )
            return file.read()


def _spare_disk(program: Program, twins: Sequence[Task], untied: Sequence[Task]) -> None:
    """A file is on the disk twice while it is linked, so they take turns, as the plan's count of the disk assumes.

    The shipped one comes last, once the `untied` checks have let go of twins that it is not compared with.
    """
    for earlier, twin in itertools.pairwise(twins):
        twin.behind = [earlier]
    for linking in program.linking:
        linking.behind = untied
        for shard in linking.after:
            shard.behind = twins


def session_on(file: Path, interface: Interface, shards: int = 1) -> RunnerSession:
    return RunnerSession(emulator_for(file, interface, shards), interface.model, interface.methods, interface.lookahead)
