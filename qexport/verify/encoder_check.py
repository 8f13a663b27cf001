"""Runs `encoder.pte` on the emulator, and compares each row with the simulation's."""

from pathlib import Path

import torch
from torch import Tensor

from qexport.bundle.verification import EncoderRun
from qexport.checkpoints.vision import PictureFormat
from qexport.data.pictures import pixels_of, probe_picture
from qexport.errors import GateError
from qexport.htp.emulator import Emulator
from qexport.htp.encoder_interface import EncoderInterface
from qexport.models.wiring import PIXELS, ROWS
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation
from qexport.verify.distances import LARGEST_ALLOWANCE, NOISE_FACTOR, TOLERANCE


def probe_pixels(form: PictureFormat) -> Tensor:
    return torch.from_numpy(pixels_of(probe_picture(form.side), form))


def emulated_rows(file: Path, encoder: QuantizedModel, pixels: list[Tensor]) -> list[Tensor]:
    interface = EncoderInterface.of(encoder)
    emulator = Emulator(file, interface)
    return [emulator(interface.methods[0], {PIXELS: own})[ROWS][0] for own in pixels]


def check_encoder(file: Path, encoder: QuantizedModel, form: PictureFormat) -> EncoderRun:
    pixels, simulation = [probe_pixels(form)], Simulation(encoder)
    (expected,), (unrounded,) = simulation.see(pixels), simulation.unrounded().see(pixels)
    (actual,) = emulated_rows(file, encoder, pixels)
    errors, noise = ((rows - expected).norm(dim=1) / expected.norm(dim=1) for rows in (actual, unrounded))
    error, allowed = float(errors.max()), min(TOLERANCE + NOISE_FACTOR * float(noise.max()), LARGEST_ALLOWANCE)
    if not error <= allowed:
        raise GateError(
            f"The compiled encoder does not match the simulation: row {int(errors.argmax())} is off by {error:.1%}, "
            f"where {allowed:.1%} is allowed for rounding. Another --recipe makes QNN choose other kernels.",
            figures={"error": error, "allowed": allowed, "position": int(errors.argmax())},
        )
    return EncoderRun(error=error, allowance=allowed)
