"""Decoding an image the one way that student, teacher and trainer all see it."""

import hashlib
import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ...core.errors import RowError, first_line
from ...core.records import Picture
from ...core.settings import ImageFit
from .metadata import only_pixels

MAX_PIXELS = 64_000_000
# Formats whose Pillow plugins start no other program (EPS would run Ghostscript).
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
OUT_OF_MEMORY = "out of memory"
_PIXELS_PER_STRIP = 1 << 20
# Larger images are decoded one at a time, or eight threads could need 4 GB.
_LARGE_PIXELS = 16_000_000
_LARGE_TURN = threading.Lock()


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RowError(OUT_OF_MEMORY, "an image is too large to open; shrink it, or allow more memory") from error


@within_memory()
def decode_image(content: bytes) -> Image.Image:
    """The image upright and in RGB, with transparency on white."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        with _LARGE_TURN if image.width * image.height > _LARGE_PIXELS else nullcontext():
            return _upright_in_rgb(image)
    except Image.DecompressionBombError as error:
        raise RowError("oversized image", f"more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise RowError("not an image", f"expected one of {', '.join(FORMATS)}") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise RowError("broken image", first_line(error)) from error


def _upright_in_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    result = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        result.paste(_in_rgb(strip), (0, top))
    return result


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with its top row. Every whole copy of the largest image would take 256 MB."""
    rows = max(1, _PIXELS_PER_STRIP // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # A plain conversion would clip all but the darkest greys to white.
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@within_memory()
def pixel_digest(image: Image.Image) -> str:
    """The same for the same pixels, whatever file they were saved in."""
    digest = hashlib.sha256(repr(image.size).encode())
    for _, strip in _strips(image):
        digest.update(strip.tobytes())
    return digest.hexdigest()[:24]


def fitted_size(width: int, height: int, fit: ImageFit) -> tuple[int, int]:
    """The size the model sees. With `multiple` 28 this is Qwen2.5-VL's published resizing rule."""
    if fit.square:
        return (math.isqrt(fit.max_pixels),) * 2
    step = fit.multiple
    columns, rows = round(width / step), round(height / step)
    if columns * rows * step**2 > fit.max_pixels:
        shrink = math.sqrt(width * height / fit.max_pixels)
        columns, rows = math.floor(width / shrink / step), math.floor(height / shrink / step)
    elif columns * rows < 4:
        grow = math.sqrt(4 * step**2 / (width * height))
        columns, rows = math.ceil(width * grow / step), math.ceil(height * grow / step)
    # A sliver keeps one patch on its short side, so its long side must give way to stay in budget.
    longest = max(1, fit.max_pixels // step**2)
    return step * min(max(columns, 1), longest), step * min(max(rows, 1), longest)


def prepare_image(picture: Picture, fit: ImageFit) -> Image.Image:
    return _fitted(decode_image(picture.read()), fit)


def prepared_size(picture: Picture, fit: ImageFit) -> tuple[int, int]:
    """From the header alone, so the sides of a photo that is stored turned come swapped."""
    with Image.open(io.BytesIO(picture.read()), formats=FORMATS) as header:
        return fitted_size(header.width, header.height, fit)


def image_to_send(picture: Picture, fit: ImageFit) -> tuple[str, bytes]:
    """A media type and a file with exactly the prepared pixels, and nothing of where or when it was made."""
    content = picture.read()
    with suppress(OSError), Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as header:
        is_ready = header.mode in ("RGB", "L") and header.size == fitted_size(*header.size, fit)
        if is_ready and not header.has_transparency_data and only_pixels(content) == content:
            return Image.MIME[header.format or ""], content
    return "image/png", _png(_fitted(decode_image(content), fit), compress_level=1)


def image_to_share(picture: Picture) -> bytes:
    """A file that decodes to the picture's own pixels, and holds nothing else."""
    content, orientation = picture.read(), 1
    with warnings.catch_warnings(action="ignore"), suppress(OSError):
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as header:
            turn = header.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = int(turn) if turn in range(2, 9) else 1
    if (stripped := only_pixels(content, orientation)) == content:
        return content
    with suppress(RowError):  # Some tags change the pixels, such as a PNG's orientation.
        if stripped and pixel_digest(decode_image(stripped)) == picture.digest:
            return stripped
    return _png(decode_image(content), compress_level=6)


@within_memory()
def _png(image: Image.Image, compress_level: int) -> bytes:
    image.info.clear()
    image.save(png := io.BytesIO(), "PNG", compress_level=compress_level)
    return png.getvalue()


@within_memory()
def _fitted(image: Image.Image, fit: ImageFit) -> Image.Image:
    # Each family's own filter: SmolVLM takes squares by Lanczos, Qwen resizes bicubically.
    resample = Image.Resampling.LANCZOS if fit.square else Image.Resampling.BICUBIC
    return image.resize(fitted_size(image.width, image.height, fit), resample)
