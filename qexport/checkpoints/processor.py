"""A vision model's own image processor, as transformers runs it."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from qexport.checkpoints.vision import PictureFormat, Vision
from qexport.errors import InputError


class ImageProcessor:
    def __init__(self, folder: Path, vision: Vision) -> None:
        self.folder, self.vision = folder, vision
        try:
            self._inner: Any = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise self._unusable(error) from error

    @property
    def format(self) -> PictureFormat:
        inner = self._inner
        try:
            return PictureFormat(
                side=self.vision.side,
                resample=Image.Resampling(inner.resample).name.lower(),
                rescale=inner.rescale_factor if inner.do_rescale else 1,
                mean=inner.image_mean if inner.do_normalize else (0, 0, 0),
                std=inner.image_std if inner.do_normalize else (1, 1, 1),
            )
        except (ValidationError, ValueError, AttributeError) as error:
            raise self._unusable(error) from error

    def __call__(self, pictures: list[Image.Image]) -> dict[str, Tensor]:
        """The whole model's arguments for one prompt. The pictures have the encoder's size already."""
        found = self._inner([pictures], return_tensors="pt", **self.vision.family.processor_options)
        return {"pixel_values": found["pixel_values"].to(torch.float32)}

    def _unusable(self, error: Exception) -> InputError:
        return InputError(
            f"{self.folder.name} has no usable preprocessor_config.json ({type(error).__name__}), which says how its "
            "pictures are prepared. Save the model's processor with it.",
            key="images",
        )
