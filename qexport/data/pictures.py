"""Users' pictures, as the encoder takes them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from qexport.checkpoints.vision import PictureFormat
from qexport.errors import InputError
from qexport.files.paths import user_path
from qexport.host.cache import file_sha256

FORMATS = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",), "WEBP": (".webp",), "BMP": (".bmp",), "GIF": (".gif",)}
FORMATS |= {"TIFF": (".tif", ".tiff"), "AVIF": (".avif",)}
SUFFIXES = [suffix for suffixes in FORMATS.values() for suffix in suffixes]
MAX_PIXELS, MAX_BYTES = 80_000_000, 200_000_000
# Ranges settle after a few pictures, and each costs seconds. One in three is held out.
FEWEST, MOST, HELD_OUT_SHARE = 3, 12, 3


class PictureSet(NamedTuple):
    calibration: list[Path]
    held_out: list[Path]

    @property
    def files(self) -> list[Path]:
        return [*self.calibration, *self.held_out]

    @property
    def identity(self) -> list[str]:
        return [file_sha256(file) for file in self.files]


def pictures_in(folder: Path) -> list[Path]:
    """With those of its subfolders. Hidden files and other kinds of file are passed over."""
    if not os.path.isdir(folder):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        raise InputError(f"{folder} is not a folder. Give --images a folder of pictures.")
    named = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and not path.is_dir())
    files = sorted(path for path in named if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    if not files:
        raise InputError(f"{folder} has no pictures. Put some there ({', '.join(SUFFIXES)}).")
    return files


def choose_pictures(folder: Path) -> PictureSet:
    """Up to MOST, by their content alone: neither a file's name nor a second copy changes which are held out."""
    files = pictures_in(folder)
    for file in files:
        with _opened(file):
            pass
    step = -(-len(files) // (8 * MOST))  # a large folder is not hashed whole
    by_content = {file_sha256(file): file for file in files[::step]}
    chosen = [by_content[content] for content in sorted(by_content)][:MOST]
    if len(chosen) < FEWEST:
        raise InputError(
            f"{folder} has {len(chosen)} different pictures, and calibration and its check need {FEWEST}. "
            f"Add some like those that your app will see; up to {MOST} are used."
        )
    held_out = len(chosen) // HELD_OUT_SHARE
    return PictureSet(chosen[held_out:], chosen[:held_out])


def checked_pictures(names: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[Path]:
    files = [user_path(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]
    for file in files:
        with _opened(file):
            pass
    return files


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    """Only the header is read until the block asks for pixels."""
    limits = f"{MAX_PIXELS // 10**6} megapixels or {MAX_BYTES // 10**6} MB"
    too_large = InputError(f"The picture {file} has more than {limits}. Scale it down.")
    try:
        if not file.is_file():  # opening a pipe would wait for ever
            raise InputError(f"The picture {file} is not a file. Check its name.")
        if file.stat().st_size > MAX_BYTES:
            raise too_large
        with Image.open(file, formats=list(FORMATS)) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            yield picture
    except Image.DecompressionBombError as error:
        raise too_large from error
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's decoders raise them all
        raise InputError(
            f"The picture {file} is damaged, unreadable or none of {', '.join(FORMATS)}. Remove it or save it again."
        ) from error


def read_picture(file: Path, form: PictureFormat) -> Image.Image:
    """Upright, in colour, on white where it is transparent, and stretched to the encoder's square."""
    with _opened(file) as stored:
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them
            picture = Image.fromarray((np.asarray(picture) // 257).clip(0, 255).astype(np.uint8))
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB").resize((form.side, form.side), Image.Resampling[form.resample.upper()])


def pixels_of(picture: Image.Image, form: PictureFormat) -> np.ndarray:
    """The encoder's input: float32 [1, 3, side, side]."""
    values = (np.asarray(picture) * form.rescale - form.mean) / form.std
    return np.ascontiguousarray(values.transpose(2, 0, 1)[None], dtype="<f4")


def probe_picture(side: int) -> Image.Image:
    """For checks, which a bundle repeats without the user's pictures. No two of its channels or parts are alike."""
    down, across = np.mgrid[:side, :side] / side
    waves = np.stack([across, np.sin(9 * down + 4 * across) ** 2, (1 - down) ** 3], -1)
    card = Image.fromarray((255 * waves).astype(np.uint8))
    draw = ImageDraw.Draw(card)
    draw.rectangle([side // 16, side // 16, side // 2, side * 5 // 8], "white")
    for line in range(side // 8, side * 9 // 16, max(2, side // 24)):
        draw.line([side // 8, line, side * 7 // 16 - line % 7 * side // 48, line], "black", max(1, side // 128))
    draw.ellipse([side * 9 // 16, side // 2, side * 15 // 16, side * 7 // 8], "red", "black")
    return card
