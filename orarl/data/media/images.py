"""Convert a Pillow image to what a viewer shows: upright, in 8 bits of sRGB, and white where it is transparent."""

import io
from contextlib import suppress
from typing import Any

import numpy as np

SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the values of the EXIF tag that involve a quarter turn
WHITE_8_BIT = 255
WHITE_16_BIT = 65535


def is_sideways(image: Any) -> bool:
    """Return whether turning the image upright swaps its width and height. Only the header is read."""
    from PIL import ExifTags, Image

    if image.format == "TIFF":  # Pillow turns a TIFF by itself
        return False
    exif = Image.Image.getexif(image)  # `image.getexif()` would decode the pixels of a PNG
    return exif.get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS


def to_upright_rgb(image: Any) -> Any:
    """Return the image as an upright RGB image, as a viewer would show it."""
    from PIL import Image, ImageOps

    Image.Image.getexif(image)  # Pillow caches this reading of the header, so the turn agrees with `is_sideways`
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # grey, in integers of 16 or 32 bits or in floats
        image = _to_8_bit(image)
    rgb = _to_srgb(image)
    if not image.has_transparency_data:
        return rgb
    background = Image.new("RGB", image.size, "white")
    alpha = image.convert("RGBA").getchannel("A")
    return Image.composite(rgb, background, alpha)


def _to_8_bit(image: Any) -> Any:
    """Scale a deep grey image to 8 bits, where Pillow's conversion would clip it at 255."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(min=0)
    nominal_white = 1 if image.mode == "F" else WHITE_16_BIT
    white = max(nominal_white, values.max())
    grey = (values * (WHITE_8_BIT / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = WHITE_8_BIT
    return Image.fromarray(grey)


def _to_srgb(image: Any) -> Any:
    """Convert an image to RGB, through its colour profile if it has one."""
    from PIL import ImageCms

    colours = image if image.mode == "CMYK" else image.convert("RGB")  # a CMYK profile needs its four channels
    profile = image.info.get("icc_profile")
    if profile:
        # A viewer too ignores a profile that is broken, or is for other channels.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB")
    return colours.convert("RGB")
