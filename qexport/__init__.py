"""Export Hugging Face decoder LLMs to verified ExecuTorch files for Qualcomm's HTP NPU."""

from qexport.api import export, plan_export
from qexport.bundle import Bundle, Evaluation
from qexport.errors import GateError, InputError, QexportError
from qexport.events import Generated, Notice, Progress
from qexport.manifest import Manifest
from qexport.plan import Plan

__all__ = [
    "Bundle",
    "Evaluation",
    "GateError",
    "Generated",
    "InputError",
    "Manifest",
    "Notice",
    "Plan",
    "Progress",
    "QexportError",
    "export",
    "plan_export",
]
