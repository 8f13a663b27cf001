"""A file that runs a shard at a time, against ExecuTorch's runtime on the whole of it."""

import pytest
import torch

from qexport.errors import GateError
from qexport.host import snapshots
from qexport.host.cache import Entry
from qexport.htp.emulator import Emulator
from qexport.htp.shard_emulator import ShardEmulator
from qexport.inference.session import RunnerSession
from qexport.plan import emulator_runs

from support.checkpoints import make_model
from support.pipeline import GENERIC, compile_file, drive, interface_for, make_target, quantize, tiny, verify

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lowering")]


@pytest.mark.parametrize("options", [{}, GENERIC], ids=["qnn", "generic"])
def test_each_call_gives_the_same_bytes_even_after_a_kill(options, tmp_path, monkeypatch):
    model = tiny(depth=3)
    target = make_target(model, shards=(1, 1, 1), **options)
    file, interface, calls, expected = compile_file(model, target, tmp_path), interface_for(model, target), [], []
    whole = Emulator(file, interface)

    def recorded(method, wires):
        calls.append((method, {name: values.clone() for name, values in wires.items()}))
        expected.append(whole(method, wires))
        return expected[-1]

    drive(RunnerSession(recorded, model, interface.methods), prompt=3, steps=2)
    torch.testing.assert_close(ShardEmulator(file, interface).calls(calls), expected, rtol=0, atol=0)

    begun, run_shard = [], ShardEmulator._run_shard

    def killed_once_in_the_last(self, index, runs):
        begun.append(index)
        if begun == [0, 1, 2]:
            raise InterruptedError
        run_shard(self, index, runs)

    monkeypatch.setattr(ShardEmulator, "_run_shard", killed_once_in_the_last)
    monkeypatch.setattr(snapshots, "EVERY_SECONDS", 0)
    stored = snapshots.Snapshots(Entry("test", str(tmp_path.name)))
    with pytest.raises(InterruptedError):
        ShardEmulator(file, interface, stored).calls(calls)
    torch.testing.assert_close(ShardEmulator(file, interface, stored).calls(calls), expected, rtol=0, atol=0)
    assert begun == [0, 1, 2, 2]


def test_a_large_file_is_verified_by_shard_and_other_weights_fail(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(emulator_runs, "LARGE_FILE_BYTES", 0)
    monkeypatch.delattr(Emulator, "__call__")
    model, changed = tiny(), make_model(num_key_value_heads=1)
    target = make_target(model, shards=(1, 1))
    file = compile_file(model, target, tmp_path)
    assert verify(file, model, target, tokenizer).runs[0].layers == 2

    changed.model.layers[1].mlp.down_proj.weight.data.neg_()
    other = quantize(changed)
    other.header.sections.update(model.header.sections)  # so that only the integers differ
    with pytest.raises(GateError, match="does not match the simulation"):
        verify(file, type(model)(other.path, other.header), target, tokenizer)
