"""Each kind of image file loads as the picture that a viewer shows."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from gaugelab.datamodules import DataError
from gaugelab.datamodules.image_files import ImageFiles

GREY = np.arange(200, dtype=np.uint8).reshape(10, 20)  # short of white, so that a stretch shows


def shown(name, image=None, **options):
    """The pixels that a class folder gives for one file."""
    Path("a").mkdir(exist_ok=True)
    if image is not None:
        image = image if isinstance(image, Image.Image) else Image.fromarray(image)
        image.save(Path("a", name), **options)
    return ImageFiles(Path(), ["a"]).pixels(0).astype(int)


def assert_grey(pixels, expected, atol=0):
    np.testing.assert_allclose(pixels, np.stack([expected] * 3, -1), atol=atol, rtol=0)


DEEP = {
    "16-bit.png": GREY.astype("<u2") * 257,
    "16-bit.pgm": GREY.astype("<u2") * 257,
    "16-bit.tif": GREY.astype("<u2") * 257,
    "big-endian.tif": (GREY.astype("<u2") * 257).astype(">u2"),
    "16-bits-in-32.tif": GREY.astype("i4") * 257,
    "32-bit.tif": (GREY / 255 * (2**31 - 1)).astype("i4"),
    "8-bits-in-32.tif": GREY.astype("i4"),
    "float.tif": GREY.astype("f4") / 255,
    "float-to-255.tif": GREY.astype("f4"),
    "float-to-65535.tif": GREY.astype("f4") * 257,
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_images_keep_their_brightness(name):
    assert_grey(shown(name, DEEP[name]), GREY)


def test_unsigned_32_bit_samples_do_not_wrap():
    samples = (GREY.astype("u4") * 0x01010101).view("i4")
    shown("x.tif", samples)
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))  # SampleFormat
    Path("a/x.tif").write_bytes(Path("a/x.tif").read_bytes().replace(signed, unsigned))
    assert_grey(shown("x.tif"), GREY)


@pytest.mark.parametrize("dtype", ["f4", "<u2"])
def test_a_tiff_whose_zero_is_white(dtype):
    shown("x.tif", DEEP["float.tif" if dtype == "f4" else "16-bit.tif"])
    black, white = (struct.pack("<HHIH", 262, 3, 1, kind) for kind in (1, 0))  # Photometric
    Path("a/x.tif").write_bytes(Path("a/x.tif").read_bytes().replace(black, white))
    assert_grey(shown("x.tif"), 255 - GREY)


def test_floats_of_any_range_are_stretched_and_missing_values_are_black():
    values = np.array([[-10, 0, 10, 20, np.nan, np.inf]], "f4")
    assert_grey(shown("x.tif", values), [[0, 85, 170, 255, 0, 255]])


@pytest.mark.parametrize(("name", "mode"), [("x.png", "RGBA"), ("x.png", "LA"), ("x.tif", "RGBA")])
def test_black_ink_on_transparency_lies_over_white(name, mode):
    ink = Image.new(mode, (20, 10))
    ink.putalpha(Image.fromarray(GREY))
    assert_grey(shown(name, ink), 255 - GREY)


@pytest.mark.parametrize(
    ("name", "mode", "clear"),
    [("x.png", "P", 0), ("x.gif", "P", 0), ("x.png", "L", 0), ("x.png", "RGB", (0, 0, 0))],
)
def test_a_transparent_colour_is_white(name, mode, clear):
    pixels = shown(name, Image.fromarray(GREY).convert(mode), transparency=clear)
    assert_grey(pixels, np.where(GREY == 0, 255, GREY))


def test_a_transparent_16_bit_value_is_white():
    pixels = shown("x.png", DEEP["16-bit.png"], transparency=257)
    assert_grey(pixels, np.where(GREY == 1, 255, GREY))


# How a camera stores an upright picture, for each of EXIF's orientations.
STORED = {
    2: np.fliplr(GREY),
    3: np.rot90(GREY, 2),
    4: np.flipud(GREY),
    5: GREY.T,
    6: np.rot90(GREY),
    7: np.rot90(GREY, 2).T,
    8: np.rot90(GREY, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_photograph_is_upright(mode, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    options = {"quality": 100} if name == "x.jpg" else {}
    picture = Image.fromarray(STORED[orientation]).convert(mode)
    assert_grey(shown(name, picture, exif=exif, **options), GREY, atol=2)


@pytest.mark.parametrize("metadata", [{"exif": b"Exif\0\0damaged!"}, {"icc_profile": b"damaged"}])
def test_damaged_metadata_does_not_hide_the_picture(metadata):
    assert_grey(shown("x.png", GREY, **metadata), GREY)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_embedded_colour_profile_is_applied(mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    red = Image.new("RGB", (4, 4), (204, 0, 0)).convert(mode)
    np.testing.assert_allclose(shown("x.png", red, icc_profile=swapped)[0, 0], [0, 0, 204], atol=1)


@pytest.mark.parametrize("suffix", ["jfif", "gif", "PPM", "avif", "tga", "jp2", "mpo", "qoi"])
def test_every_format_is_read(suffix):
    if f".{suffix.lower()}" not in Image.registered_extensions():
        pytest.skip("this Pillow lacks the format")
    picture = Image.new("RGB", (16, 16), (90, 90, 90))
    assert_grey(shown(f"x.{suffix}", picture), np.full((16, 16), 90), atol=2)


@pytest.mark.parametrize("suffix", ["png", "gif", "tif", "qoi"])
def test_a_damaged_file_of_any_format_is_named(suffix):
    shown(f"x.{suffix}", Image.fromarray(GREY).convert("RGB"))
    path = Path(f"a/x.{suffix}")
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(DataError, match=f"Cannot read the image {path}"):
        shown(path.name)
