"""Compiling for the chip, and checking the result on the emulator. Each shard and each check is a task."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qexport.artifact.model import QuantizedModel
from qexport.bundle.manifest import PROGRAM, QUANTIZED
from qexport.bundle.verification import Compilation, EmulatorRun
from qexport.events import Advance
from qexport.host import sdk
from qexport.host.cache import Entry, digest
from qexport.host.isolation import release_memory
from qexport.host.tasks import Task
from qexport.htp.contract import check_contract
from qexport.htp.interface import Interface
from qexport.htp.lower import Shard, capture_templates, compile_shard, link
from qexport.pipeline.checkpoint import Checkpoint
from qexport.pipeline.stages import Pending, Stages
from qexport.plan import memory
from qexport.plan.checks import Check, checks_of
from qexport.plan.plan import Plan
from qexport.runner import Method, Target
from qexport.runtime.verify import interface_of, run_check

CONTEXT = "context.bin"
VERIFY = "Verify on the emulator"


class Compiling:
    def __init__(self, stages: Stages, plan: Plan, quantized: Entry, stop_tokens: list[int]) -> None:
        self.stages, self.plan, self.quantized, self.stop_tokens = stages, plan, quantized, stop_tokens
        self.target = target = plan.only_target()
        name, tracing = f"Compile for {target.soc}", memory.tracing_bytes(plan.architecture)
        self._templates = {
            method: Task(stage=name, work=partial(self._capture, method), memory=tracing)
            for method in target.file_methods
        }
        entry = stages.entry("compiled", quantized.key, target.model_dump(), stop_tokens)
        shards = self._shards(name, entry, self._interface, target, target.file_methods)
        work, linking = (
            partial(self._link, entry, shards),
            memory.linking_bytes(plan.architecture, plan.recipe_details, target),
        )
        self.file = stages.pending(name, entry, Compilation, work, PROGRAM, after=shards, memory=linking)
        self.program = entry.folder / PROGRAM
        self._all_shards = shards
        for task in self._templates.values():
            task.done = self.file.done

    def checks(self, checkpoint: Checkpoint) -> list[Pending[EmulatorRun]]:
        return [self._check(check, checkpoint) for check in checks_of(self.target, self.plan.architecture.weights)]

    def clean_up(self) -> None:
        """The shards are kept until what is made of them is in the cache, so that a kill loses none."""
        for shard in self._all_shards:
            with shard.entry.lock:
                shard.entry.remove()

    def _interface(self) -> Interface:
        return Interface.of(open_quantized(self.quantized), self.target, self.stop_tokens)

    def _capture(self, method: Method) -> None:
        capture_templates(open_quantized(self.quantized), method)

    def _shards(
        self, name: str, owner: Entry, interface: Callable[[], Interface], target: Target, methods: list[Method]
    ) -> list[Pending[Shard]]:
        def work(entry: Entry, index: int, advance: Advance) -> Shard:
            with entry.writing(CONTEXT) as path:
                return compile_shard(interface(), target, index, path)

        after, shards = [self._templates[method] for method in methods], []
        sizes = memory.compiler_bytes(self.plan.architecture, self.plan.recipe_details, target, len(methods))
        for index, size in enumerate(sizes):
            entry = Entry("shard", digest(owner.key, index))
            shard = partial(work, entry, index)
            shards.append(self.stages.pending(name, entry, Shard, shard, CONTEXT, after=after, memory=size))
        return shards

    def _link(self, entry: Entry, shards: list[Pending[Shard]], advance: Advance) -> Compilation:
        interface = self._interface()
        with entry.writing(PROGRAM) as path:
            compilation = link(_contexts(shards), interface, self.target, path)
            check_contract(path, interface, len(shards))
        return compilation

    def _check(self, check: Check, checkpoint: Checkpoint) -> Pending[EmulatorRun]:
        entry, twin = self.stages.entry("verified", self.file.entry.key, check.file, check.method), check.target.twin()

        def interface() -> Interface:
            return interface_of(check, open_quantized(self.quantized))

        def work(advance: Advance) -> EmulatorRun:
            file = entry.folder / PROGRAM if shards else self.program
            try:
                if shards:
                    entry.folder.mkdir(exist_ok=True)
                    link(_contexts(shards), interface(), twin, file)
                    release_memory()
                return run_check(check, file, self.program, open_quantized(self.quantized), checkpoint.tokenizer())
            finally:
                entry.discard(PROGRAM)

        shards = [] if check.file == PROGRAM else self._shards(VERIFY, entry, interface, twin, [check.method])
        self._all_shards = [*self._all_shards, *shards]
        after = [*shards, self.file] if check.file == PROGRAM or check.ties_weights else shards
        size = memory.check_bytes(self.plan.architecture, self.plan.recipe_details, check)
        return self.stages.pending(VERIFY, entry, EmulatorRun, work, after=after, memory=size)


def _contexts(shards: list[Pending[Shard]]) -> dict[Path, Shard]:
    return {shard.entry.folder / CONTEXT: shard.result() for shard in shards}


def open_quantized(quantized: Entry) -> QuantizedModel:
    sdk.activate()
    return QuantizedModel(quantized.folder / QUANTIZED)
