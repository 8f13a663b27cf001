"""Pictures as people have them."""

import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from qexport.checkpoints.vision import PictureFormat
from qexport.data.pictures import MOST, checked_pictures, choose_pictures, pixels_of, read_picture
from qexport.errors import InputError

from support.vision import blotches, save_pictures

FORMAT = PictureFormat(side=16, resample="lanczos", rescale=1 / 255, mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 1))
UPRIGHT = blotches(0)


def read(file):
    return np.asarray(read_picture(file, FORMAT)).astype(int)


def expected(picture=UPRIGHT):
    return np.asarray(picture.resize((16, 16), Image.Resampling.LANCZOS))


def turned(file):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held a quarter turn to the right
    UPRIGHT.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif, quality=100, subsampling=0)


SAVES = {
    "turned.JPG": turned,
    "cmyk.jpeg": lambda file: UPRIGHT.convert("CMYK").save(file, quality=100),
    "opaque.PNG": lambda file: UPRIGHT.convert("RGBA").save(file),
    "lossless.WebP": lambda file: UPRIGHT.save(file, lossless=True),
    "really a png.jpg": lambda file: UPRIGHT.save(file, "PNG"),
    "scan.tif": UPRIGHT.save,
}


@pytest.mark.parametrize("name", SAVES)
def test_each_way_to_save_a_picture_gives_the_same_one(name, tmp_path):
    SAVES[name](tmp_path / name)
    assert np.abs(read(tmp_path / name) - expected()).max() <= 3


@pytest.mark.parametrize("bits", [8, 16])
def test_grey_becomes_three_equal_channels(bits, tmp_path):
    grey = UPRIGHT.convert("L")
    (grey if bits == 8 else Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)).save(tmp_path / "grey.png")
    assert np.array_equal(read(tmp_path / "grey.png"), expected(grey.convert("RGB")))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode, tmp_path):
    Image.new(mode, (9, 9)).save(tmp_path / "clear.png", **{"transparency": 0} if mode == "P" else {})
    assert (read(tmp_path / "clear.png") == 255).all()


def test_pixels_are_planes_of_red_green_and_blue():
    pixels = pixels_of(Image.new("RGB", (16, 16), (255, 51, 0)), FORMAT)
    assert (pixels.shape, pixels.dtype) == ((1, 3, 16, 16), np.float32)
    assert pixels[0, :, 3, 5].tolist() == pytest.approx([1.8, 0, -0.3], abs=1e-6)


def test_stray_files_names_and_copies_change_nothing(tmp_path):
    clean, messy = save_pictures(tmp_path / "clean"), tmp_path / "messy"
    (messy / "trip" / ".thumbnails").mkdir(parents=True)
    (messy / "folder.png").mkdir()
    for number, file in enumerate(sorted(clean.iterdir(), reverse=True)):
        shutil.copy(file, messy / "trip" / f"IMG {number}.PNG")
    shutil.copy(file, messy / "copy.png")
    for name in ("Thumbs.db", ".DS_Store", "._IMG 0.PNG", "notes.txt", "trip/.thumbnails/0.png"):
        (messy / name).write_text("no picture")
    chosen = choose_pictures(messy)
    assert chosen.identity == choose_pictures(clean).identity
    assert (len(chosen.calibration), len(chosen.held_out)) == (4, 2)


def test_a_large_folder_gives_only_the_most_that_are_used(tmp_path):
    assert len(set(choose_pictures(save_pictures(tmp_path, 120)).identity)) == MOST


@pytest.mark.parametrize(("count", "message"), [(0, "has no pictures"), (2, "2 different pictures")])
def test_too_few_are_refused(count, message, tmp_path):
    with pytest.raises(InputError, match=message):
        choose_pictures(save_pictures(tmp_path, count))


def test_a_broken_picture_is_named(tmp_path):
    (save_pictures(tmp_path) / "empty.jpg").touch()
    with pytest.raises(InputError, match=r"empty\.jpg is damaged"):
        choose_pictures(tmp_path)
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"cut\.png is damaged"):
        read(tmp_path / "cut.png")


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_picture_is_refused_by_its_header(side, tmp_path):
    UPRIGHT.save(file := tmp_path / "huge.png")
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png has more than 80 megapixels"):
        checked_pictures(file)
