"""A `.pte` in the making, and the tasks that compile its shards or its twin's."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from qexport.bundle.manifest import PROGRAM
from qexport.checkpoints.architecture import Architecture
from qexport.events import Advance
from qexport.host import sdk
from qexport.host.cache import Entry, digest
from qexport.host.stages import Pending, Stages
from qexport.host.tasks import Task
from qexport.htp.call_shapes import Method, Sinks
from qexport.htp.interface import Interface
from qexport.htp.lower import Shard, compile_shard, link
from qexport.htp.records import Compilation
from qexport.htp.template import Templates
from qexport.plan import memory_needs
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.records import EVICTOR
from qexport.runners.target import Target

CONTEXT = "context.bin"


class Program(NamedTuple):
    """A `.pte` with the templates that it is emitted from, and the tasks that have yet to make them."""

    file: Path
    key: str
    templates: Callable[[Sequence[Method]], Templates]
    tracing: Mapping[Method, Task] = {}
    linking: Sequence[Pending[Compilation]] = ()
    evicting: Sequence[Pending[Sinks]] = ()
    seeing: Sequence[Pending[Compilation]] = ()

    @property
    def tasks(self) -> list[Task]:
        return [*self.tracing.values(), *self.seeing, *self.linking, *self.evicting]

    @property
    def evictor(self) -> Path:
        """Where it is, if the target has one."""
        return (self.evicting[0].entry.folder if self.evicting else self.file.parent) / EVICTOR

    @property
    def picture_folder(self) -> Path:
        """Where the encoder and the token table are, if the target has them."""
        return self.seeing[0].entry.folder if self.seeing else self.file.parent

    @classmethod
    def stored(cls, file: Path, templates: Templates) -> Self:
        """Its key is new, so nothing about it is taken from the cache."""
        return cls(file, digest(os.urandom(16).hex()), lambda methods: templates)


@dataclass(frozen=True)
class Lowering:
    """The tasks that make one file from a program's templates."""

    stages: Stages
    program: Program
    interface: Interface
    target: Target
    architecture: Architecture
    recipe: Recipe

    def linking(
        self, name: str, entry: Entry, check: Callable[[Path], None] | None = None, scratch: bool = False
    ) -> Pending[Compilation]:
        """It leaves PROGRAM in the entry, if that passes the `check`."""
        methods, options = self.interface.methods, self.target.compile_options
        traced = [task for method, task in self.program.tracing.items() if method in methods]
        shards: list[Pending[Shard]] = []
        for size in memory_needs.compiler_bytes(self.architecture, self.recipe, self.target, len(methods)):
            own = Entry("shard", digest(entry.key, len(shards)))
            work = partial(self._compile, own, len(shards))
            shards.append(self.stages.pending(name, own, Shard, work, CONTEXT, after=traced, memory=size, scratch=True))

        def join(advance: Advance) -> Compilation:
            sdk.activate()
            contexts = {shard.entry.folder / CONTEXT: shard.result() for shard in shards}
            with entry.writing(PROGRAM) as path:
                compilation = link(contexts, self.interface, options, path)
                if check:
                    check(path)
            return compilation

        size = (
            memory_needs.linking_bytes(self.architecture, self.recipe, self.target)
            if check
            else memory_needs.JOINING_BYTES
        )
        return self.stages.pending(name, entry, Compilation, join, PROGRAM, after=shards, memory=size, scratch=scratch)

    def _compile(self, entry: Entry, index: int, advance: Advance) -> Shard:
        sdk.activate()
        templates = self.program.templates(self.interface.methods)
        with entry.writing(CONTEXT) as path:
            return compile_shard(self.interface, templates, self.target.compile_options, index, path)
