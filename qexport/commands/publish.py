"""`qexport publish`."""

from typing import Annotated

from typer import Argument, Option

from qexport.bundle.describe import size
from qexport.bundle.release import publisher
from qexport.commands import output


def publish(
    bundles: Annotated[list[str], Argument(metavar="BUNDLE...", help="A bundle for each chip, or a folder of them.")],
    to: Annotated[str, Option(metavar="FOLDER|hf:OWNER/NAME", help="A folder, or a repository on the Hub.")],
    public: Annotated[bool, Option("--public", help="Let anyone read the repository, with your prompt.")] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Write the files that an app needs, and an index of them by chip."""
    with output.showing_progress() as listener:
        release = publisher.publish(bundles, to, public=public, listener=listener)
    if as_json:
        output.print_json(release)
        return
    share = release.bytes / release.bundle_bytes
    rows = {
        "Release": release.target + (" (public)" if release.public else ""),
        "Published": ", ".join(release.published),
        "Kept": ", ".join(release.kept),
        "Size": f"{size(release.bytes)}, {share:.0%} of the bundles; {size(release.new_bytes)} of it is new",
    }
    output.print_fields({name: value for name, value in rows.items() if value})
