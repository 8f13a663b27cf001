"""Getting a bundle onto a device, and finding out why it does not run. Importing this does not import torch."""

from qexport.device.deployment import DeviceRun, deploy, deploy_commands
from qexport.device.health import doctor
from qexport.device.inspection import Inspection, inspect
from qexport.device.logs import Explanation, explain
from qexport.device.verdicts import Check

__all__ = [
    "Check",
    "DeviceRun",
    "Explanation",
    "Inspection",
    "deploy",
    "deploy_commands",
    "doctor",
    "explain",
    "inspect",
]
