import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from qexport.files import joining


def test_the_library_reads_every_tensor_of_the_joined_files(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "PIECE_BYTES", 7)
    kinds = (torch.int8, torch.float32, torch.int16, torch.uint8)
    parts = [{f"{file}/{kind}": torch.arange(file, 15).to(kind) for kind in kinds} for file in range(3)]
    parts[1] |= {"empty": torch.zeros(0), "scalar": torch.tensor(2.5)}
    for index, part in enumerate(parts):
        save_file(part, tmp_path / str(index), {"own": "left out"})
    joining.join_safetensors([tmp_path / str(index) for index in range(3)], tmp_path / "all", {"note": 'é"'})
    torch.testing.assert_close(load_file(tmp_path / "all"), parts[0] | parts[1] | parts[2], rtol=0, atol=0)
    assert safe_open(tmp_path / "all", "pt").metadata() == {"note": 'é"'}
