"""What ExecuTorch's stock LLM runners expect of a file, release by release."""

import re
from typing import Literal, NamedTuple

from qexport.errors import InputError
from qexport.files.schema import Record

RunnerLayout = Literal["qnn", "generic"]  # for qnn_llama_runner, or for the runner that all backends share
DECODE, PREFILL, FORWARD = "kv_forward", "prefill_forward", "forward"
EVAL_MODES = {"kv": 0, "hybrid": 1, "lookahead": 2}
PROGRAMS: dict[RunnerLayout, str] = {"qnn": "qnn_llama_runner", "generic": "llama_main"}

# The oldest release that reads a mask of each rank. No runner checks the rank: a wrong one is misread.
OLDEST_RUNNER = {3: "1.1", 4: "1.4"}
OLDEST_BY_MODEL_VERSION = {"gemma4": "1.5"}  # older ones abort on the name
OLDEST_GENERIC_RUNNER = "1.2"  # the first llama_main that reads a prompt from a file
# Releases up to this one are built against this QNN, which refuses a file from a newer compiler.
LAST_RELEASE_ON_OLD_QNN, OLD_QNN = (1, 5), "2.37"


def version_tuple(text: str, what: str = "version") -> tuple[int, int]:
    found = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.[\w.+-]*)?", text.strip().lower())
    if not found:
        raise InputError(f"The {what} {text!r} is not a version. Write it as major.minor, such as 1.4 or 2.37.")
    return int(found[1]), int(found[2])


def latest(*releases: str) -> str:
    return max(releases, key=version_tuple)


def oldest_for_versions(*model_versions: str) -> str:
    """The oldest release whose qnn_llama_runner knows each decoder_model_version."""
    return latest(*(OLDEST_BY_MODEL_VERSION.get(name, OLDEST_RUNNER[3]) for name in model_versions))


def predates(runtime: str | None, release: str) -> bool:
    return runtime is not None and version_tuple(runtime) < version_tuple(release)


def mask_rank_of(runtime: str | None) -> int:
    """The rank of the mask that an ExecuTorch release's runner reads."""
    if runtime is None:
        return 4
    release = version_tuple(runtime, "runtime")
    if release < (1, 1):
        raise InputError(
            f"The runtime {runtime} is too old: its runner wants a cache tensor for every head, "
            "a layout that qexport does not write. Use ExecuTorch 1.1 or later."
        )
    return 3 if release < (1, 4) else 4


class Method(NamedTuple):
    name: str
    tokens: int  # in one call
    context: int  # the columns of its mask: the cache's slots, and then the call's tokens


class Lookahead(Record):
    """The shape of a call in lookahead decoding (Fu et al., arXiv:2402.02057)."""

    window: int  # how many continuations are drafted side by side
    ngram: int  # the most tokens that a call can give
    guesses: int  # how many n-grams a call verifies

    @property
    def tokens(self) -> int:
        """The runner's mask is undefined for any further ones, so the method has exactly these."""
        return (self.window + self.guesses) * (self.ngram - 1)

    @property
    def parents(self) -> list[int]:
        """The token that each one follows; -1 is the cache. Drafts come first, level by level, and then guesses."""
        parents = [*range(-1, self.window - 1), *range(self.window * (self.ngram - 2))]
        for _ in range(self.guesses):
            parents += [0, *range(len(parents), len(parents) + self.ngram - 2)]
        return parents


class Target(Record):
    """Everything that lowering needs besides the quantized model."""

    soc: str
    mode: Literal["hybrid", "kv", "lookahead"]
    context: int
    prefill: int | None  # None in kv mode
    weight_sharing: bool
    emulator: bool
    shards: tuple[int, ...]  # the number of layers in each context
    mask_rank: int
    layout: RunnerLayout = "qnn"
    lookahead: Lookahead | None = None

    @property
    def file_methods(self) -> list[Method]:
        """The one that generates comes first."""
        if self.layout == "generic":
            return [Method(FORWARD, 1, self.context)]
        prefill = [Method(PREFILL, self.prefill, self.context)] if self.prefill else []
        return [Method(DECODE, self.lookahead.tokens if self.lookahead else 1, self.context), *prefill]

    @property
    def methods(self) -> dict[str, int]:
        """How many tokens each method takes in a call."""
        return {method.name: method.tokens for method in self.file_methods}

    @property
    def shared_buffer(self) -> bool:
        """Whether the runner keeps its tensors in memory that the DSP maps. The generic one cannot."""
        return self.layout == "qnn" and not self.emulator

    @property
    def kind(self) -> str:
        return "generic" if self.layout == "generic" else self.mode

    @property
    def oldest_runner(self) -> str:
        """By the layout alone. The model and its tokenizer may need a later one."""
        return OLDEST_GENERIC_RUNNER if self.layout == "generic" else OLDEST_RUNNER[self.mask_rank]

    @property
    def longest_prompt(self) -> int:
        return self.context - (self.prefill or 1)

    def only_target(self) -> "Target":
        return Target(**{name: getattr(self, name) for name in Target.model_fields})

    def twin(self) -> "Target":
        """The same ops in a file that the x86 emulator loads."""
        return self.only_target().model_copy(update={"weight_sharing": False, "emulator": True})
