from dataclasses import replace

import pytest

from qexport.bundle.float_model import find_float_model


@pytest.fixture(scope="session")
def bundle(bundle):
    """As a worker is handed it: with the place of its float model."""
    record = find_float_model(bundle.manifest.model, None, None)
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"model": record}))
