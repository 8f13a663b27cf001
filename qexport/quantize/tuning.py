"""Distils the float model into a quantized one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from qexport.bundle.manifest import QUANTIZED, Tuning
from qexport.data.calibration import short_windows
from qexport.data.chat import Passage
from qexport.events import Notice, Reporter
from qexport.host.cache import Entry
from qexport.host.cores import cores
from qexport.host.system import IS_WINDOWS
from qexport.host.threads import threads_per_op
from qexport.quantize.gpu_budget import GpuBudget
from qexport.quantize.own_text import write_windows
from qexport.quantize.student import Student, round_all, round_coarse
from qexport.quantized.host_section import Rounding
from qexport.quantized.model import QuantizedModel

HELD_OUT_TOKENS = 2048
# Both rates fall to zero. The first is on the logarithm of a scale.
SCALE_RATE = 1e-3
# How far a code could get in a whole run if all its gradients agreed. So only those change whose gradients mostly do.
CODE_TRAVEL = 2.0
FASTEST_CODES = 0.02  # in a step. Any faster, and many change at once, each for the same error
REPORTS = 4
# Only torch can split a step. With a fixed number, the result is the same on all hosts that have as many cores.
# One with fewer gets fewer, since there MKL's threads spin, and a long product takes a hundred times as long.
THREADS = 4
# With codes, a step has more windows, and the state is too large to store after each.
CODE_WINDOWS, STEPS_A_SAVE = 8, 200


@contextmanager
def _fast_products() -> Iterator[None]:
    """A GPU's, with ten bits of each number. That is far finer than the codes' own noise."""
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


class Tuner:
    def __init__(self, model: QuantizedModel, teacher: Any, device: str, budget: GpuBudget) -> None:
        self.teacher, self.device, self.budget = teacher, device, budget
        self.student = student = Student(model, device, budget.moves_codes)
        groups = [{"params": list(part.values())} for part in (student.changes, student.codes)]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        self._state = "codes.pt" if budget.moves_codes else "scales.pt"

    def tune(
        self,
        windows: list[list[int]],
        held_out: list[Passage],
        tokens: int,
        entry: Entry,
        reporter: Reporter,
        before_storing: Callable[[], None] = lambda: None,
    ) -> Tuning:
        """Write QUANTIZED into a cache entry, going on from the last step that an earlier run stored."""
        text, moves_codes = torch.tensor(short_windows(windows), device=self.device), self.budget.moves_codes
        count, every = (CODE_WINDOWS, STEPS_A_SAVE) if moves_codes else (1, 1)
        size = count * text.shape[1]
        steps = math.ceil(tokens / size)
        if moves_codes:
            text = self._with_own_text(text, steps * count, entry, reporter, before_storing)
        order = _shuffled(len(text), steps * count).view(steps, count)
        done, before = self._resume(entry) if entry.has(self._state) else (0, self._held_out_kl(held_out))
        for step in range(done, steps):
            reporter(step, steps)
            left = 1 - step / steps
            kl = self._step(text[order[step]], SCALE_RATE * left, min(2 * CODE_TRAVEL / steps, FASTEST_CODES) * left)
            if (step + 1) * REPORTS // steps > step * REPORTS // steps:
                reporter.listener(Notice(f"After {(step + 1) * size:,} tokens, the last step's KL is {kl:.4f}."))
            if (step + 1) % every == 0:
                before_storing()
                with entry.writing(self._state) as path:
                    torch.save((step + 1, before, self.student.parameters(), self.optimizer.state_dict()), path)
        after, changed = self._held_out_kl(held_out), self.student.changed_codes()
        before_storing()
        with entry.writing(QUANTIZED) as path:
            self.student.save(path)
        for path in entry.folder.glob("*.pt"):
            entry.discard(path.name)
        return Tuning(tokens=steps * size, kl_before=before, kl_after=after, changed_codes=changed)

    @_fast_products()
    def _with_own_text(
        self, given: Tensor, wanted: int, entry: Entry, reporter: Reporter, before_storing: Callable[[], None]
    ) -> Tensor:
        parts, missing = [given], wanted - len(given)
        if missing > 0:
            reporter.listener(Notice(f"The float model writes {missing * given.shape[1]:,} more tokens to tune on."))
        while missing > 0:
            reporter(wanted - missing, wanted)
            if not entry.has(name := f"text.{len(parts)}.pt"):
                written = write_windows(self.teacher, given, min(missing, self.budget.written_at_once), len(parts))
                before_storing()
                with entry.writing(name) as path:
                    torch.save(written.contiguous(), path)
            parts.append(torch.load(entry.folder / name, self.device))
            missing -= len(parts[-1])
        return torch.cat(parts)

    @torch.no_grad()
    def _resume(self, entry: Entry) -> tuple[int, float]:
        # The optimizer keeps the tensors that it is given, and Windows cannot replace a file that is mapped.
        done, before, stored, moments = torch.load(entry.folder / self._state, "cpu", mmap=not IS_WINDOWS)
        for parameter, values in zip(self.student.parameters(), stored, strict=True):
            parameter.copy_(values)
        self.optimizer.load_state_dict(moments)
        return done, before

    @torch.enable_grad()
    @_fast_products()
    def _step(self, windows: Tensor, *rates: float) -> float:
        self.optimizer.zero_grad()
        total = 0.0
        for some in windows.split(self.budget.windows_at_once):
            with threads_per_op(min(THREADS, cores())):
                loss = self._kl(some, round_coarse).sum() / windows.numel()
                loss.backward()
            total += loss.item()
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self.optimizer.step()
        self.student.keep_codes_in_range()
        return total

    @torch.no_grad()
    def _held_out_kl(self, passages: list[Passage]) -> float:
        """With every activation on its grid, so that a range which tuning has left counts against it."""
        rows = [self._kl(torch.tensor([row], device=self.device), round_all)[0, scored] for row, scored in passages]
        return float(torch.cat(rows).mean())

    def _kl(self, windows: Tensor, rounding: Rounding) -> Tensor:
        """Of each token."""
        with torch.no_grad():
            expected = self.teacher(windows, use_cache=False).logits.log_softmax(-1)
        actual = self.student.logits(windows, rounding).log_softmax(-1)
        return torch.nn.functional.kl_div(actual, expected, reduction="none", log_target=True).sum(-1)


def _shuffled(known: int, wanted: int) -> Tensor:
    """Window numbers. Each comes once before any comes again."""
    rounds = range(math.ceil(wanted / known))
    return torch.cat([torch.randperm(known, generator=torch.Generator().manual_seed(seed)) for seed in rounds])[:wanted]
