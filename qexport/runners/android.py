"""What Android's stock `LlmModule` can run, and the Maven artifacts that an app needs."""

from qexport.runners.target import Target, version_tuple

# Releases that published apps depend on. A version is added here only once it has been seen in use.
EXECUTORCH_BY_MASK_RANK = {3: "1.3.1", 4: "1.5.1"}
QNN_RUNTIMES = ("2.50.0", "2.51.0", "2.52.0")


def module_obstacle(target: Target, window_mask: bool) -> str | None:
    """The module's QNN runner has its mode and its model version built in."""
    if target.layout == "generic":
        return None
    if window_mask:
        return "it passes one mask, and this model takes a second one for its sliding window. Use `--layout generic`"
    if target.mode != "hybrid":
        return "it needs an export with `--mode hybrid` or `--layout generic`"
    return None


def qnn_runtime(compiler: str) -> str | None:
    """The oldest known `qnn-runtime` that loads what this compiler made."""
    return next((version for version in QNN_RUNTIMES if version_tuple(version) >= version_tuple(compiler)), None)
