"""Distils the float model into a quantized one by moving each row's scale. Codes and block steps stay.

Any scale is on QNN's grid, so what is tuned is what is compiled.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qexport.artifact.encodings import Encoding
from qexport.artifact.host import HostSection, Operands
from qexport.artifact.model import QuantizedModel
from qexport.artifact.operands import exact_operands
from qexport.bundle.manifest import QUANTIZED, Tuning
from qexport.events import Notice, Reporter
from qexport.host.cache import Entry
from qexport.models.chat import Passage
from qexport.models.sections import layer_index
from qexport.models.slots import run_section
from qexport.models.threads import threads_per_op
from qexport.models.wiring import LOGITS, POSITIONS, TOKENS
from qexport.quantize.multipliers import make_multipliers_exact
from qexport.quantize.text import short_windows

HELD_OUT_TOKENS = 2048
LEARNING_RATE = 1e-3  # on the logarithm of a scale; it falls to zero
REPORTS = 4
# A step is one window, which only torch can split. With a fixed number, the result is the same on any cores.
THREADS = 4
STATE = "state.pt"

Wires = dict[str, Tensor]


class Tuner:
    def __init__(self, model: QuantizedModel, teacher: Any, device: str) -> None:
        self.model, self.teacher, self.device = model, teacher, device
        self.sections = {name: model.section(name) for name in model.decoder.section_names}
        self.changes = {
            (name, key): torch.zeros(len(weight.scales), device=device, requires_grad=True)
            for name, section in self.sections.items()
            for key, weight in section.weights.items()
            if layer_index(name) is not None and ".rotate_" not in key
        }
        self.optimizer = torch.optim.Adam(self.changes.values(), betas=(0.9, 0.99))
        self.graphs = {name: model.host_section(name) for name in self.sections}

    @threads_per_op(THREADS)
    def tune(
        self,
        windows: list[list[int]],
        held_out: list[Passage],
        tokens: int,
        entry: Entry,
        reporter: Reporter,
        before_storing: Callable[[], None] = lambda: None,
    ) -> Tuning:
        """Write QUANTIZED into a cache entry, going on from the last step that an earlier run finished."""
        pieces = short_windows(windows)
        length, steps = len(pieces[0]), math.ceil(tokens / len(pieces[0]))
        done, before = self._resume(entry) if entry.has(STATE) else (0, self._held_out_kl(held_out))
        for step in range(done, steps):
            reporter(step, steps)
            order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(step // len(pieces)))
            kl = self._step(pieces[order[step % len(pieces)]], LEARNING_RATE * (1 - step / steps))
            if (step + 1) * REPORTS // steps > step * REPORTS // steps:
                reporter.listener(Notice(f"After {(step + 1) * length:,} tokens, the last window's KL is {kl:.4f}."))
            before_storing()
            with entry.writing(STATE) as path:
                torch.save((step + 1, before, self.changes, self.optimizer.state_dict()), path)
        result = Tuning(tokens=steps * length, kl_before=before, kl_after=self._held_out_kl(held_out))
        before_storing()
        with entry.writing(QUANTIZED) as path:
            self._save(path)
        entry.discard(STATE)
        return result

    @torch.no_grad()
    def _resume(self, entry: Entry) -> tuple[int, float]:
        done, before, changes, moments = torch.load(entry.folder / STATE)
        for key, change in self.changes.items():
            change.copy_(changes[key])
        self.optimizer.load_state_dict(moments)
        return done, before

    @torch.enable_grad()
    def _step(self, tokens: list[int], rate: float) -> float:
        self.optimizer.zero_grad()
        loss = self._kl(tokens).mean()
        loss.backward()
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def _held_out_kl(self, passages: list[Passage]) -> float:
        return float(torch.cat([self._kl(tokens)[scored] for tokens, scored in passages]).mean())

    def _kl(self, tokens: list[int]) -> Tensor:
        """Of each token. A section is run again for its gradient, so that only one at a time is held in float."""
        given, wiring = torch.tensor([tokens], device=self.device), self.model.wiring
        with torch.no_grad():
            expected = self.teacher(given, use_cache=False).logits[0].log_softmax(-1)
        wires = {TOKENS: given.int(), POSITIONS: torch.arange(len(tokens), device=self.device).int()[None]}
        for name, section in wiring.sections.items():
            inputs = {wire: wires[wire] for wire in section.inputs if wire in wires}
            wires |= checkpoint(self._run, name, inputs, use_reentrant=False)
        actual = wires[LOGITS][0].log_softmax(-1)
        return torch.nn.functional.kl_div(actual, expected, reduction="none", log_target=True).sum(-1)

    def _run(self, name: str, inputs: Wires) -> Wires:
        section, wiring = self.sections[name], self.model.wiring
        operands = exact_operands(section, self.device)
        for key in section.weights:
            if (name, key) in self.changes:
                operands[key] = functools.partial(_scaled, operands[key], self.changes[name, key].exp())
        call = functools.partial(_simulate, self.graphs[name], operands, section.encodings)
        return run_section(call, wiring, name, inputs, wiring.read_after(name) | {LOGITS})

    @torch.no_grad()
    def _save(self, path: Path) -> None:
        tensors = load_file(self.model.path)
        for name, section in self.sections.items():
            moved = {
                key: dataclasses.replace(weight, scales=weight.scales * self.changes[name, key].exp().cpu())
                for key, weight in section.weights.items()
                if (name, key) in self.changes
            }
            if moved:
                tuned = dataclasses.replace(section, weights=section.weights | moved, encodings=dict(section.encodings))
                make_multipliers_exact(tuned, self.graphs[name].products)
                tensors |= {f"{name}/{key}/scales": tuned.weights[key].scales for key in moved}
        save_file(tensors, path, safe_open(self.model.path, "pt").metadata())


def _scaled(multiply: Any, factors: Tensor, states: Tensor) -> Tensor:
    return multiply(states) * factors


def _simulate(
    graph: HostSection, operands: Operands, encodings: dict[str, Encoding], *inputs: Tensor
) -> tuple[Tensor, ...]:
    return graph.simulate(inputs, operands, encodings, _round_coarse)


def _round_coarse(name: str, values: Tensor, encoding: Encoding) -> Tensor:
    """Only an 8-bit cache is coarse enough to matter. The gradient passes as if it were not rounded."""
    return values + (encoding.snap(values.detach()) - values.detach()) if encoding.bits == 8 else values
