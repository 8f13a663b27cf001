"""`qexport cache`."""

from typing import Annotated, Literal

from typer import Argument, Option

from qexport.bundle.describe import size
from qexport.commands import output
from qexport.errors import InputError
from qexport.host.pruning import cache_contents, prune_cache


def cache(
    action: Annotated[Literal["list", "prune"], Argument(help="prune removes whatever is not in use.")] = "list",
    older_than: Annotated[float, Option(min=0, metavar="DAYS", help="Prune only what was not used for so long.")] = 0,
    as_json: output.JsonFlag = False,
) -> None:
    """List the sizes of the stage cache and the logs, or prune them."""
    if action == "prune":
        _prune(older_than, as_json)
    elif older_than:
        raise InputError(f"--older-than applies to pruning. Use `qexport cache prune --older-than {older_than:g}`.")
    else:
        _list(as_json)


def _list(as_json: bool) -> None:
    contents = cache_contents()
    if as_json:
        output.print_json(contents)
        return
    output.out.print(f"{contents.path}\n", soft_wrap=True)
    rows = contents.stages | {"total": contents.total}
    output.print_table(
        ("Stage", "Entries", "Size"), ((name, row.entries, size(row.bytes)) for name, row in rows.items())
    )


def _prune(older_than: float, as_json: bool) -> None:
    pruned = prune_cache(older_than)
    if as_json:
        output.print_json(pruned)
        return
    output.out.print(f"Removed {pruned.removed.entries} entries and logs, {size(pruned.removed.bytes)}.")
    if pruned.in_use.entries:
        output.out.print(f"Kept {pruned.in_use.entries} that are in use, {size(pruned.in_use.bytes)}.")
