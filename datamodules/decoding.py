"""An image file's pixels, as a viewer shows them."""

import io
import struct
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from .errors import DataError

VERSION = 2  # names the caches of decoded images: raise it whenever a file's pixels would change

# Pillow recognises these formats, but needs another program to decode them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# Where Pillow looks for an orientation. It turns a TIFF by itself.
_ORIENTED_BY = {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}
_SAME_COLOUR = 2  # levels of 255, within which a profile counts as sRGB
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
        # Given a path, Pillow maps an uncompressed TIFF, and scrambles one that is rotated.
        with path.open("rb") as stream, Image.open(stream) as file:
            file.load()
            if _ORIENTED_BY & file.info.keys():
                with suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF
                    ImageOps.exif_transpose(file, in_place=True)
            image = _to_srgb(_to_eight_bits(file) if file.mode[0] in "IF" else file)
            if side and (factor := side / min(image.size)) < 1:
                size = round(image.width * factor), round(image.height * factor)
                image = image.resize(size, Image.Resampling.BILINEAR)
            return np.array(image)
    except UnidentifiedImageError as error:
        raise DataError(f"Cannot read the image {path}: its format is not recognised.") from error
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
        target = ImageCms.createProfile("sRGB")
        # Threads share the transform, so it must not remember its last pixel.
        transform = ImageCms.buildTransform(
            source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    # Most profiles are sRGB under some name, and applying one takes longer than decoding.
    colours = np.array([[*product(range(0, 256, 51), repeat=3)]], np.uint8)
    chart = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if abs(change).max() > _SAME_COLOUR else None
