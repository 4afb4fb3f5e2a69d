"""An opened image as a viewer shows it: upright, 8 bits of sRGB, and on white where it is transparent."""

import io
from typing import Any

import numpy as np


def is_sideways(image: Any) -> bool:
    """Whether `shown` swaps its width and height. Only the header is read."""
    from PIL import ExifTags, Image

    # Not the format's own method, which for a PNG decodes the pixels. Pillow turns a TIFF by itself.
    return image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def shown(image: Any) -> Any:
    from PIL import Image, ImageOps

    Image.Image.getexif(image)  # Pillow keeps this reading of the header, so the turn agrees with `is_sideways`
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    colours = _srgb(image)
    if not image.has_transparency_data:
        return colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), image.convert("RGBA").getchannel("A"))


def _eight_bits(image: Any) -> Any:
    """Pillow's own conversion clips at 255. White is 65,535, or 1 in floats, unless a value is higher."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(min=0)
    white = max(1 if image.mode == "F" else 65535, values.max())
    grey = (values * (255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _srgb(image: Any) -> Any:
    from PIL import ImageCms

    colours = image if image.mode == "CMYK" else image.convert("RGB")
    if profile := image.info.get("icc_profile"):
        try:
            return ImageCms.profileToProfile(
                colours, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError:  # a viewer too ignores a profile that is broken, or is for other channels
            pass
    return colours.convert("RGB")
