"""From image files to a model's input, and from an input back to a picture."""

from __future__ import annotations

import base64
import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from onnxval.errors import InputError
from onnxval.load.folders import files_in, opened
from onnxval.load.limits import MAX_IMAGE_PIXELS
from onnxval.load.model import Value
from onnxval.load.recipe import Recipe

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_SMALLEST_PICTURE = 8
# The EXIF orientations that lay an image on its side.
_SIDEWAYS = (5, 6, 7, 8)
# The brightest 8-bit level that 12 bits reach in a 16-bit file.
_TWELVE_BITS = 16
NEARLY_BLACK = "this 16-bit image uses at most 12 bits, so it loads nearly black: scale it to the full range"


@dataclass(frozen=True)
class Placement:
    """Where an image of `size` (width, height) lies in a model's input."""

    size: tuple[int, int]
    left: int
    top: int
    width: int
    height: int

    @classmethod
    def of(cls, image: NDArray[Any], recipe: Recipe, height: int, width: int) -> Placement:
        size = image.shape[1], image.shape[0]
        if recipe.resize != "letterbox":
            return cls(size, 0, 0, width, height)
        ratio = min(height / size[1], width / size[0])
        columns, rows = (max(1, round(side * ratio)) for side in size)
        return cls(size, (width - columns) // 2, (height - rows) // 2, columns, rows)

    def in_image(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """Boxes [N, 4] in the input's pixels, brought back to the image's."""
        factors = np.tile([self.size[0] / self.width, self.size[1] / self.height], 2)
        return np.asarray((boxes - np.tile([self.left, self.top], 2)) * factors, np.float64)


def image_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the folder's images in natural order."""
    source = Path(path)
    if source.is_file():
        return [source]
    if files := files_in(source, IMAGE_SUFFIXES):
        return files
    raise InputError(f"{source} holds no images ({', '.join(IMAGE_SUFFIXES)})")


def read_image(path: str | os.PathLike[str], notes: list[str] | None = None) -> NDArray[np.uint8]:
    """Height × width × RGB, turned upright. Transparency is dropped, as OpenCV and torchvision drop it."""
    with _opened_image(path) as image:
        # Pillow narrows 16-bit colour as it decodes, so only the file's own layout tells.
        is_deep = image.mode.startswith("I") or any(";16" in str(tile[3]) for tile in image.tile)
        pixels = _as_rgb(ImageOps.exif_transpose(image) or image, path)
    if notes is not None and is_deep and pixels.max() <= _TWELVE_BITS:
        notes.append(NEARLY_BLACK)
    return pixels


def upright_size(path: Path) -> tuple[int, int]:
    """The width and height of what `read_image` gives."""
    with _opened_image(path) as image:
        # A PNG without EXIF data would be decoded in search of it.
        has_exif = image.format != "PNG" or "exif" in image.info
        is_sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        # Pillow has already turned a TIFF's size.
        return (image.height, image.width) if is_sideways and image.format != "TIFF" else image.size


@contextmanager
def _opened_image(path: str | os.PathLike[str]) -> Iterator[ImageFile.ImageFile]:
    too_large = f"{path} is over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels: scale it down"
    formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
    # Given a path instead of a file, Pillow maps a raw TIFF into memory, and scrambles one that is rotated.
    with opened(Path(path)) as file, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(file, formats=formats) as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    raise InputError(too_large)
                yield image
        except Image.DecompressionBombError as error:
            raise InputError(too_large) from error
        except (OSError, ValueError, SyntaxError) as error:
            cause = getattr(error, "strerror", None) or "it is truncated or is not an image"
            raise InputError(f"cannot read the image {path}: {cause}") from error


def _as_rgb(image: Image.Image, path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    if image.mode == "F":
        raise InputError(f"{path} holds floating-point pixels, whose range is unknown: save it as .npy")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return np.array(image.convert("RGB"))


def apply_recipe(image: NDArray[np.uint8], recipe: Recipe, height: int, width: int) -> NDArray[np.float32]:
    """Channels × height × width. The resize is OpenCV's bilinear one; a letterbox is centred."""
    import cv2

    at = Placement.of(image, recipe, height, width)
    pixels = np.full((height, width, 3), recipe.pad, np.uint8)
    pixels[at.top : at.top + at.height, at.left : at.left + at.width] = cv2.resize(image, (at.width, at.height))
    planes = pixels.transpose(2, 0, 1)[:: -1 if recipe.channels == "bgr" else 1].astype(np.float32, order="C")
    planes *= np.float32(recipe.scale)
    planes -= _per_channel(recipe.mean)
    planes /= _per_channel(recipe.std)
    return planes


def _per_channel(values: Sequence[float]) -> NDArray[np.float32]:
    return np.asarray(values, np.float32).reshape(-1, 1, 1)


def image_axes(shape: Sequence[int | str | None] | None) -> tuple[int, int, int] | None:
    """The axes of channel, height and width, if this can be the shape of an image or of a batch of them."""
    if shape is None or len(shape) not in (3, 4):
        return None
    first, middle, last = range(len(shape) - 3, len(shape))
    # Three axes that start with 1 are more often a batch of one mask or sequence than a grey image.
    for channels in (3, 1) if len(shape) == 4 else (3,):
        if shape[first] == channels:
            return first, middle, last
        if shape[last] == channels:
            return last, first, middle
    return (first, middle, last) if len(shape) == 4 and not isinstance(shape[first], int) else None


def picture(arrays: Mapping[str, Value], recipe: Recipe | None = None) -> str | None:
    """The first image of the largest image-like input, as a base64 PNG of the same size."""
    image = _as_image(arrays, recipe)
    return None if image is None else _encoded(image, "PNG")


def thumbnail(arrays: Mapping[str, Value], recipe: Recipe | None, longest_side: int) -> str | None:
    """As `picture`, but a small JPEG."""
    if (image := _as_image(arrays, recipe)) is None:
        return None
    image.thumbnail((longest_side, longest_side))
    return _encoded(image, "JPEG")


def _encoded(image: Image.Image, file_format: str) -> str:
    content = io.BytesIO()
    image.save(content, file_format)
    return base64.b64encode(content.getvalue()).decode()


def _as_image(arrays: Mapping[str, Value], recipe: Recipe | None) -> Image.Image | None:
    images = [planes for value in arrays.values() if (planes := _first_image(value)) is not None]
    if not images:
        return None
    planes = max(images, key=np.size)
    pixels: NDArray[Any] = np.broadcast_to(planes, (3, *planes.shape[1:])).astype(np.float32)
    pixels[~np.isfinite(pixels)] = 0
    if planes.dtype.kind not in "iu":
        if recipe is None:
            pixels = _visible(pixels)
        else:
            pixels = (pixels * _per_channel(recipe.std) + _per_channel(recipe.mean)) / np.float32(recipe.scale)
    if recipe is not None and recipe.channels == "bgr":
        pixels = pixels[::-1]
    return Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def _first_image(value: Value) -> NDArray[Any] | None:
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OSUc" or not value.size:
        return None
    axes = image_axes(value.shape)
    if axes is None or min(value.shape[axes[1]], value.shape[axes[2]]) < _SMALLEST_PICTURE:
        return None
    planes = np.moveaxis(value, axes, (-3, -2, -1))
    return planes[0] if planes.ndim == 4 else planes


def _visible(pixels: NDArray[np.float32]) -> NDArray[Any]:
    """Bring pixels of unknown normalisation to 0..255."""
    low, high = float(pixels.min()), float(pixels.max())
    if low >= 0 and high <= 1:
        return pixels * 255
    if low >= 0 and 32 < high <= 255:
        return pixels
    return (pixels - low) * (255 / ((high - low) or 1))
