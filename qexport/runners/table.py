"""Each runner, by the name that `--layout` gives it."""

from qexport.runners.generic import GenericRunner
from qexport.runners.multimodal import MultimodalRunner
from qexport.runners.qnn_text import QnnTextRunner
from qexport.runners.records import RunnerLayout
from qexport.runners.runner import Runner

# A model that names no layout is planned for the first that can run it.
RUNNERS: dict[RunnerLayout, Runner] = {
    runner.layout: runner for runner in (QnnTextRunner(), GenericRunner(), MultimodalRunner())
}
