"""A file's settings, with what its runner makes of them."""

from qexport.htp.call_shapes import Method
from qexport.htp.compile_options import CompileOptions
from qexport.runners.records import FileSettings
from qexport.runners.runner import Runner
from qexport.runners.table import RUNNERS


class Target(FileSettings):
    """Everything that lowering needs besides the quantized model."""

    @property
    def runner(self) -> Runner:
        return RUNNERS[self.layout]

    @property
    def file_methods(self) -> list[Method]:
        return self.runner.methods(self)

    @property
    def methods(self) -> dict[str, int]:
        """How many tokens each method takes in a call."""
        return {method.name: method.tokens for method in self.file_methods}

    @property
    def compile_options(self) -> CompileOptions:
        return CompileOptions(self.soc, self.shards, self.weight_sharing, self.runner.shares_buffers(self))

    @property
    def kind(self) -> str:
        return self.runner.kind(self.mode)

    @property
    def longest_prompt(self) -> int:
        return self.context - (self.prefill or 1)

    @property
    def longest_runner_prompt(self) -> int:
        """For the command-line runner, which unlike an app may have an evictor."""
        return self.sequence_length - 1 if self.sinks else self.longest_prompt

    def only_target(self) -> "Target":
        return Target(**{name: getattr(self, name) for name in Target.model_fields})

    def twin(self) -> "Target":
        """The same ops in a file that the x86 emulator loads."""
        return self.only_target().model_copy(update={"weight_sharing": False, "emulator": True})
