"""What only the tokenizer can tell a dry run about the user's data."""

from collections.abc import Sequence
from functools import partial

from qexport.events import ignore
from qexport.host.isolation import new_log, run_in_worker
from qexport.plan.plan import Plan
from qexport.worker import calls


def dry_run_warnings(plans: Sequence[Plan]) -> list[list[str]]:
    """Those of each plan. One worker serves them all, and none starts unless a plan has data of the user's."""
    if not any(plan.has_users_data for plan in plans):
        return [[] for _ in plans]
    return run_in_worker(partial(calls.check_data, list(plans)), ignore, new_log("dry-run"))
