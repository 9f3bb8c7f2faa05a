"""Read an image file as people see it. Importing this module needs pillow."""

import re
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from toolkit.base.errors import ToolkitError

UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError, ImageCms.PyCMSError)


def read_image(path: str | Path, pixel_range: Sequence[float] | None = None, *, strict: bool = False) -> Image.Image:
    """Return the image in RGB: upright, by the colour profile of a CMYK file, and on white where it is transparent.

    `pixel_range` has the values of black and white in an image of more than 8 bits. `strict` refuses an image that
    would lose most of its content.
    """
    with Image.open(path) as file:
        is_deep = any(re.search(";16[BLN]", str(tile[3])) for tile in file.tile)
        if strict and file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
            raise ToolkitError(f"{path} holds several images. Save the one to use as a file of its own.")
        image: Image.Image = file
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
    if image.mode.startswith("I") or image.mode == "F":  # which `convert` would clip at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        black, white = pixel_range or (0, 1 if image.mode == "F" else 65535)
        is_outside = values.min() < black or values.max() > white
        if black == white or (not pixel_range and (is_outside or (strict and np.ptp(values) < white / 4))):
            raise ToolkitError(
                f"{path} has pixel values from {values.min():g} to {values.max():g}, which do not suit a range of "
                f"{black:g} to {white:g}. Give --pixel-range BLACK WHITE for all images, such as 0 4095 for 12 bits."
            )
        image = Image.fromarray(((values - black) / (white - black) * 255).round().clip(0, 255).astype(np.uint8))
    elif (
        strict and is_deep and (tuple(pixel_range) != (0, 65535) if pixel_range else np.ptp(image.convert("RGB")) < 64)
    ):
        raise ToolkitError(
            f"{path} has 16-bit colour, of which only the upper 8 bits can be read. Convert the images to 8 bits, or "
            "give --pixel-range 0 65535 if they use that whole range."
        )
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile = ImageCms.ImageCmsProfile(BytesIO(image.info["icc_profile"]))
        image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
        if strict and np.min(image) == 255 and np.ptp(layer.getchannel("A")):
            raise ToolkitError(f"{path} is white on a transparent background, so it is blank. Give it a background.")
    return image if image.mode == "RGB" else image.convert("RGB")
