import json

import pytest


@pytest.fixture
def configured(checkpoint, tmp_path):
    """The tiny checkpoint with another config, which is all that a plan reads."""

    def make(**changes):
        config = json.loads((checkpoint / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        for name in ("model.safetensors", "tokenizer.json"):
            (tmp_path / name).unlink(missing_ok=True)
            (tmp_path / name).symlink_to(checkpoint / name)
        return tmp_path

    return make


@pytest.fixture
def fixed_blocks(tmp_path):
    """The default's formats, with nothing measured."""
    (tmp_path / "blocks.yaml").write_text("base: 16a4w_block\n")
    return tmp_path / "blocks.yaml"
