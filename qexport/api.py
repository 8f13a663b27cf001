"""Planning and exporting from Python. The keywords are the command's flags; docs/python.md lists them."""

import os
from pathlib import Path
from typing import Any

from qexport.bundle import Bundle
from qexport.events import Listener, Notice, ignore
from qexport.htp import sdk
from qexport.isolation import new_log, run_in_worker
from qexport.options import ExportOptions
from qexport.plan import Plan
from qexport.planning import host_warnings, make_plan
from qexport.publishing import check_output, staging


def plan_export(model: str | os.PathLike[str], soc: str, **options: Any) -> Plan:
    """Check the options and return what an export would do. No weights are read."""
    return make_plan(ExportOptions.checked(model=model, soc=soc, **options))


def export(model: str | os.PathLike[str], soc: str, *, listener: Listener = ignore, **options: Any) -> Bundle:
    """Export a model for a chip, and return the finished bundle."""
    sdk.check_host()
    return run_plan(plan_export(model, soc, **options), listener)


def run_plan(plan: Plan, listener: Listener = ignore, log: Path | None = None) -> Bundle:
    sdk.library_folder()
    out = Path(plan.out)
    check_output(out, plan.force)
    for warning in host_warnings(plan):
        listener(Notice(warning))
    with staging(out, plan.force) as folder:
        manifest = run_in_worker(
            "qexport.compile:export", plan, folder, listener=listener, log=log or new_log("export")
        )
    return Bundle(out, manifest)
