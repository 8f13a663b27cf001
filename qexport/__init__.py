"""Export Hugging Face decoder LLMs to verified ExecuTorch files for Qualcomm's HTP NPU."""

import importlib
from typing import TYPE_CHECKING

from qexport.errors import GateError, InputError, QexportError

__all__ = [
    "BatchPlan",
    "BatchSummary",
    "Bundle",
    "Evaluation",
    "GateError",
    "Generated",
    "Generation",
    "InputError",
    "JobResult",
    "Manifest",
    "Notice",
    "Plan",
    "Progress",
    "QexportError",
    "Quantized",
    "Release",
    "compile_for_chips",
    "compile_model",
    "export",
    "export_batch",
    "export_for_chips",
    "plan_batch",
    "plan_compile",
    "plan_export",
    "plan_quantize",
    "publish",
    "quantize_model",
]

if TYPE_CHECKING:
    from qexport.api import (
        Bundle,
        Quantized,
        compile_model,
        export,
        plan_compile,
        plan_export,
        plan_quantize,
        quantize_model,
    )
    from qexport.batch.chips import compile_for_chips, export_for_chips
    from qexport.batch.jobs import BatchPlan, plan_batch
    from qexport.batch.run import export_batch
    from qexport.batch.summary import BatchSummary, JobResult
    from qexport.bundle.manifest import Manifest
    from qexport.bundle.release.publisher import Release, publish
    from qexport.bundle.stored import Evaluation
    from qexport.events import Generated, Notice, Progress
    from qexport.inference.requests import Generation
    from qexport.plan.plan import Plan
else:
    # Each is imported on first use: this file runs before the command line can handle Ctrl-C.
    _MODULES = {
        "api": (
            "Bundle",
            "Quantized",
            "compile_model",
            "export",
            "plan_compile",
            "plan_export",
            "plan_quantize",
            "quantize_model",
        ),
        "batch.chips": ("compile_for_chips", "export_for_chips"),
        "batch.jobs": ("BatchPlan", "plan_batch"),
        "batch.run": ("export_batch",),
        "batch.summary": ("BatchSummary", "JobResult"),
        "bundle.manifest": ("Manifest",),
        "bundle.release.publisher": ("Release", "publish"),
        "bundle.stored": ("Evaluation",),
        "events": ("Generated", "Notice", "Progress"),
        "inference.requests": ("Generation",),
        "plan.plan": ("Plan",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"qexport.{module}"), name)
        raise AttributeError(f"module 'qexport' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
