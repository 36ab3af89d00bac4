"""An image file's pixels, as a viewer shows them."""

import io
import struct
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag

from .errors import DataError

VERSION = 2  # names the caches of decoded images: raise it whenever a file's pixels would change

# Pillow recognises these formats, but needs another program to decode them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_USUAL_WHITES = (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)


@cache
def suffixes() -> frozenset[str]:
    """The suffixes, in lower case, of every format that Pillow decodes."""
    formats = Image.registered_extensions()
    readable = {*Image.OPEN, "MPO"} - _NOT_DECODED  # the JPEG plugin opens MPO
    return frozenset(suffix for suffix, name in formats.items() if name in readable)


def decode(path: Path, side: int | None = None) -> np.ndarray:
    """uint8 sRGB [height, width, 3], upright and over white, its shorter side at most `side`."""
    try:
        with Image.open(path) as file:
            file.load()
            with suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF data
                ImageOps.exif_transpose(file, in_place=True)
            image = _to_srgb(_to_eight_bits(file) if file.mode[0] in "IF" else file)
            if side and (factor := side / min(image.size)) < 1:
                size = round(image.width * factor), round(image.height * factor)
                image = image.resize(size, Image.Resampling.BILINEAR)
            return np.array(image)
    except Exception as error:  # each of Pillow's plugins has its own errors for a damaged file
        raise DataError(f"Cannot read the image {path}: {error}.") from error


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of 16 or 32 bits, which Pillow's `convert` would clip."""
    stored, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "I" and tags and tags.get(Tag.SampleFormat, (1,)) == (1,):
        stored = stored.view(np.uint32)  # Pillow reads unsigned TIFF samples as signed
    values = stored.astype(np.float64)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        black, white = 0, 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    else:
        black, white = _display_range(values[np.isfinite(values)])
    grey = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # "white is zero"
        grey = 1 - grey
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 1
    return Image.fromarray((255 * grey).round().astype(np.uint8))


def _display_range(values: np.ndarray) -> tuple[float, float]:
    """Black and white for floats and signed or 32-bit integers, whose formats do not fix them.

    White is a usual one where the brightest value reaches a quarter of it, so that images keep
    their relative brightness. Any other range is stretched, as scientific viewers do.
    """
    low, high = values.min(initial=0), values.max(initial=1)
    return low, next((white for white in _USUAL_WHITES if white / 4 <= high <= white), high)


def _to_srgb(image: Image.Image) -> Image.Image:
    profile, alpha = image.info.get("icc_profile"), None
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if profile and (transform := _colour_transform(profile, mode)):
        image = transform.apply(image.convert(mode))
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


@lru_cache(maxsize=32)
def _colour_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From an embedded profile to sRGB. None if it is sRGB, or is one that a viewer ignores."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        target, shared_by_threads = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=shared_by_threads)
    except (OSError, ImageCms.PyCMSError):
        return None
