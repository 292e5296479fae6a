"""Decoding an image the one way that student, teacher and trainer all see it."""

import hashlib
import io
import math
import re
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from ...core.errors import RowError, first_line
from ...core.records import Picture
from ...core.settings import ImageFit
from .metadata import only_pixels

MAX_PIXELS = 64_000_000
# Formats whose Pillow plugins start no other program (EPS would run Ghostscript).
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
OUT_OF_MEMORY = "out of memory"
_PIXELS_PER_STRIP = 1 << 20
# Larger images are decoded one at a time, or eight threads could need 4 GB.
_LARGE_PIXELS = 16_000_000
_LARGE_TURN = threading.Lock()
# Qwen's image processor refuses a long side of more than this many short sides.
MAX_ASPECT_RATIO = 200
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
# Of 256 levels: a smaller difference is hard to see, and so is an image with nothing brighter.
_FAINT, _DIM = 16, 64
_EXIF_ERRORS = (OSError, SyntaxError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, struct.error)

# Pillow refuses a PNG whose colour profile or comment inflates to more than this. Its default of 1 MB is too low.
PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RowError(OUT_OF_MEMORY, "an image is too large to open; shrink it, or allow more memory") from error


@within_memory()
def decode_image(content: bytes) -> Image.Image:
    """The image upright and in RGB, with 8 bits a colour and nothing transparent."""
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
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:  # The last is the AVIF decoder's.
        raise RowError("broken image", first_line(error)) from error


def _upright_in_rgb(image: Image.Image) -> Image.Image:
    lost_low_bits = _has_deep_colour(image)
    image.load()
    with suppress(*_EXIF_ERRORS):  # Pillow turns the pixels first, and only then fails to write an odd tag back.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in _DEEP_MODES and (levels := _levels_to_stretch(image)):
        image = _by_strips(image, lambda strip: _stretched(strip, *levels))
    elif image.has_transparency_data:
        image = _on_a_ground(image)
    elif image.mode != "RGB":
        image = _by_strips(image, _in_rgb)
    if lost_low_bits and _range_of(image)[1] < _DIM:
        image = ImageOps.autocontrast(image, preserve_tone=True)
    if image.format == "WEBP":  # Pillow 13 reads such a file's info again at each use.
        image = image.copy()
    image.info.clear()  # Or a model's processor would act on the EXIF again.
    return image


def _has_deep_colour(header: Image.Image) -> bool:
    """Pillow keeps the top 8 of a colour's 16 bits. Only the decoder's settings show that there were more."""
    return header.mode not in _DEEP_MODES and bool(re.search(";16[BLN]", str(getattr(header, "tile", ""))))


def _levels_to_stretch(image: Image.Image) -> tuple[float, float] | None:
    """The darkest and brightest values, if the mode's usual scale would clip them or leave next to nothing to see."""
    low, high = math.inf, -math.inf
    for _, strip in _strips(image):
        values = np.asarray(strip)
        if (finite := values[np.isfinite(values)]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    if image.mode.startswith("I;16"):
        shows_well = high >= _DIM * 256 and high - low >= _FAINT * 256
    else:
        shows_well = low > -1 and high < 256 and high - low >= _FAINT
    return None if shows_well or low >= high else (low, high)


def _stretched(image: Image.Image, low: float, high: float) -> Image.Image:
    shares = np.nan_to_num((np.asarray(image, np.float64) - low) / (high - low)).clip(0, 1)
    return Image.fromarray((255 * shares).round().astype(np.uint8))


def _on_a_ground(image: Image.Image) -> Image.Image:
    """On white, unless the drawing is so pale that it would vanish there."""
    on_white = _by_strips(image, _in_rgb)
    low, high = _range_of(on_white)
    if low < 256 - 2 * _FAINT:
        return on_white
    on_black = _by_strips(image, lambda strip: _in_rgb(strip, "black"))
    darkest, brightest = _range_of(on_black)
    return on_black if brightest - darkest > high - low else on_white


def _range_of(image: Image.Image) -> tuple[int, int]:
    levels = [place % 256 for place, count in enumerate(image.histogram()) if count]
    return min(levels), max(levels)


def _by_strips(image: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    result = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        result.paste(convert(strip), (0, top))
    return result


def decodes_as_in_format_2(content: bytes) -> bool:
    """Whether the header shows that a digest in a workspace of format 2 still holds."""
    with suppress(*_EXIF_ERRORS), Image.open(io.BytesIO(content), formats=FORMATS) as header:
        return not (header.mode in _DEEP_MODES or header.has_transparency_data or _has_deep_colour(header))
    return False


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with its top row. Every whole copy of the largest image would take 256 MB."""
    rows = max(1, _PIXELS_PER_STRIP // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _in_rgb(image: Image.Image, ground: str = "white") -> Image.Image:
    if image.mode.startswith("I;16"):  # A plain conversion would clip all but the darkest greys to white.
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA"))
    return image.convert("RGB")


@within_memory()
def pixel_digest(image: Image.Image) -> str:
    """The same for the same pixels, whatever file they were saved in."""
    digest = hashlib.sha256(repr(image.size).encode())
    for _, strip in _strips(image):
        digest.update(strip.tobytes())
    return digest.hexdigest()[:24]


def shrunk(image: Image.Image, box: tuple[int, int]) -> Image.Image:
    """To fit the box. Since Pillow 13, `thumbnail` can leave a thin image with no pixels."""
    scale = min(1, box[0] / image.width, box[1] / image.height)
    return image.resize(_scaled_size(image, scale), reducing_gap=2)


def _scaled_size(image: Image.Image, scale: float) -> tuple[int, int]:
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def fitted_size(width: int, height: int, fit: ImageFit) -> tuple[int, int]:
    """The size the model sees. With `multiple` 28 this is Qwen2.5-VL's published resizing rule."""
    if fit.square:
        return (math.isqrt(fit.max_pixels),) * 2
    step = fit.multiple
    columns, rows = round(width / step), round(height / step)
    if fit.fill:  # Gemma 4's rule.
        grow = math.sqrt(fit.max_pixels / (width * height))
        columns, rows = math.floor(grow * width / step), math.floor(grow * height / step)
    elif columns * rows * step**2 > fit.max_pixels:
        shrink = math.sqrt(width * height / fit.max_pixels)
        columns, rows = math.floor(width / shrink / step), math.floor(height / shrink / step)
    elif columns * rows < 4:
        grow = math.sqrt(4 * step**2 / (width * height))
        columns, rows = math.ceil(width * grow / step), math.ceil(height * grow / step)
    # A sliver keeps one patch on its short side, so its long side must give way to stay in budget.
    longest = max(1, fit.max_pixels // step**2)
    return step * min(max(columns, 1), longest), step * min(max(rows, 1), longest)


def _padded_size(width: int, height: int, fit: ImageFit) -> tuple[int, int]:
    """The fitted size, but with a short side long enough for MAX_ASPECT_RATIO."""
    size = fitted_size(width, height, fit)
    if max(size) <= MAX_ASPECT_RATIO * min(size):
        return size
    step, patches = fit.multiple, fit.max_pixels // fit.multiple**2
    long = max(size) // step
    while long * (short := math.ceil(long / MAX_ASPECT_RATIO)) > patches:
        long -= 1
    return (step * long, step * short) if width > height else (step * short, step * long)


def prepare_image(picture: Picture, fit: ImageFit) -> Image.Image:
    return _fitted(decode_image(picture.read()), fit)


def prepared_size(picture: Picture, fit: ImageFit) -> tuple[int, int]:
    """From the header alone, so the sides of a photo that is stored turned come swapped."""
    with Image.open(io.BytesIO(picture.read()), formats=FORMATS) as header:
        return _padded_size(header.width, header.height, fit)


def image_to_send(picture: Picture, fit: ImageFit) -> tuple[str, bytes]:
    """A media type and a file with exactly the prepared pixels, and nothing of where or when it was made."""
    content = picture.read()
    with suppress(OSError), Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as header:
        is_ready = header.mode in ("RGB", "L") and header.size == _padded_size(*header.size, fit)
        is_plain = not (header.has_transparency_data or _has_deep_colour(header))
        if is_ready and is_plain and only_pixels(content) == content:
            return Image.MIME[header.format or ""], content
    return "image/png", _png(_fitted(decode_image(content), fit), compress_level=1)


def image_to_share(picture: Picture) -> bytes:
    """A file that decodes to the picture's own pixels, and holds nothing else."""
    content, orientation = picture.read(), 1
    with warnings.catch_warnings(action="ignore"), suppress(*_EXIF_ERRORS):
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
    size, padded = fitted_size(*image.size, fit), _padded_size(*image.size, fit)
    if padded == size:
        return image.resize(size, resample)
    inner = _scaled_size(image, max(padded) / max(image.size))
    return ImageOps.pad(image.resize(inner, resample), padded, resample, color="white")
