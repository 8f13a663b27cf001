"""What only the tokenizer can tell a dry run about the user's data."""

from collections.abc import Sequence
from functools import partial

from qexport.events import Listener, ignore
from qexport.host.isolation import importing_libraries, new_log, run_in_worker
from qexport.plan.plan import Plan


def dry_run_warnings(plans: Sequence[Plan]) -> list[list[str]]:
    """Those of each plan. One worker serves them all, and none starts unless a plan has data of the user's."""
    if not any(plan.has_users_data for plan in plans):
        return [[] for _ in plans]
    return run_in_worker(partial(_in_worker, list(plans)), ignore, new_log("dry-run"))


def _in_worker(plans: list[Plan], listener: Listener) -> list[list[str]]:
    with importing_libraries():
        from qexport.worker.data_check import check_data
    return check_data(plans)
