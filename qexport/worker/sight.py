"""The pictures of one conversation, as a backend sees them."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from qexport.bundle.manifest import QUANTIZED_ENCODER, Manifest
from qexport.bundle.stored import Backend, StoredBundle, StoredModel
from qexport.checkpoints.loading import load_whole
from qexport.checkpoints.processor import ImageProcessor
from qexport.data.chat import render
from qexport.data.conversations import Conversation
from qexport.data.picture_prompts import count_marks, marked_text, picture_token, prompt_ids, with_marks
from qexport.data.pictures import pixels_of, read_picture
from qexport.errors import InputError
from qexport.models.picture_rows import PictureRows
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation
from qexport.tokenizer.tokenizer import Tokenizer


class Sight:
    def __init__(self, bundle: StoredModel, backend: Backend, tokenizer: Tokenizer, files: list[Path]) -> None:
        self.bundle, self.backend, self.tokenizer = bundle, backend, tokenizer
        self.vision, record = bundle.manifest.model.architecture.vision, bundle.manifest.pictures
        self.pictures = [read_picture(file, record.format) for file in files] if record else []

    def shown_in(self, conversation: Conversation) -> Conversation:
        """With the pictures in the user's last turn, unless it has marks for them."""
        if not self.pictures or count_marks(conversation) == len(self.pictures):
            return conversation
        messages = list(conversation.messages)
        if not (turns := [turn for turn, message in enumerate(messages) if message["role"] == "user"]):
            raise InputError("The messages have no turn of the user for the pictures to go with. Add --prompt.")
        asked = messages[turns[-1]]
        messages[turns[-1]] = asked | {"content": with_marks(asked["content"], len(self.pictures))}
        return conversation.with_messages(messages)

    def prompt(self, conversation: Conversation) -> list[int]:
        if not self.vision or not (marks := count_marks(conversation)):
            return render(self.tokenizer, conversation, open_turn=True)
        if marks > len(self.pictures):
            raise InputError(f"The conversation has {marks} <image> marks. Give an --image for each, or remove them.")
        return prompt_ids(self.tokenizer, self.vision, marked_text(self.tokenizer, self.vision, conversation))

    def rows_in(self, prompt: list[int]) -> PictureRows | None:
        """A prompt that has lost its oldest turns has the last pictures."""
        if not self.vision or not (places := prompt.count(token := picture_token(self.tokenizer, self.vision))):
            return None
        if places > self.vision.rows * len(self.pictures):
            raise InputError(f"The prompt has a place for a picture ({self.vision.family.token}). Give it an --image.")
        return PictureRows.placed(prompt, token, self._rows[-places:])

    @cached_property
    @torch.no_grad()
    def _rows(self) -> Tensor:
        manifest = self.bundle.manifest
        assert self.vision and manifest.pictures
        if self.backend == "float":
            whole, _ = load_whole(manifest.model, manifest.model.adapter)
            batch = ImageProcessor(manifest.model.folder(), self.vision)(self.pictures)["pixel_values"]
            return torch.cat([*whole.get_image_features(batch, return_dict=True).pooler_output])
        pixels = [torch.from_numpy(pixels_of(picture, manifest.pictures.format)) for picture in self.pictures]
        if self.backend == "emulator" and isinstance(manifest, Manifest):
            from qexport.worker.emulation import encoded  # the others need no ExecuTorch

            return torch.cat(encoded(StoredBundle(self.bundle.path, manifest), pixels))
        return torch.cat(Simulation(QuantizedModel(self.bundle.path / QUANTIZED_ENCODER)).see(pixels))
