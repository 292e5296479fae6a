"""Decoding an image the one way that student, teacher and trainer all see it."""

import hashlib
import io
import math
import warnings
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from ..core.errors import RowError, first_line
from ..core.records import Picture
from ..core.settings import ImageFit

MAX_PIXELS = 64_000_000
# Formats whose Pillow plugins start no other program (EPS would run Ghostscript).
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_PLAIN_PNG_CHUNKS = {b"IHDR", b"IDAT", b"IEND", b"pHYs"}


def decode_image(content: bytes) -> Image.Image:
    """The image upright and in RGB, with transparency on white."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(content), formats=FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError as error:
        raise RowError("oversized image", f"more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise RowError("not an image", f"expected one of {', '.join(FORMATS)}") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise RowError("broken image", first_line(error)) from error
    if image.mode.startswith("I;16"):  # A plain conversion would clip all but the darkest greys to white.
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def pixel_digest(image: Image.Image) -> str:
    """The same for the same pixels, whatever file they were saved in."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:24]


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
        if is_ready and _holds_only_pixels(header, content):
            return Image.MIME[header.format or ""], content
    image, png = _fitted(decode_image(content), fit), io.BytesIO()
    image.info.clear()
    image.save(png, "PNG", compress_level=1)
    return "image/png", png.getvalue()


def _holds_only_pixels(header: Image.Image, content: bytes) -> bool:
    if header.format == "PNG":  # Its notes may follow the pixels, where reading the header does not find them.
        place = 8
        while content[place + 4 : place + 8] in _PLAIN_PNG_CHUNKS:
            place += 12 + int.from_bytes(content[place : place + 4])
        return place == len(content)
    segments = {name for name, _ in getattr(header, "applist", ())}
    return header.format == "JPEG" and segments <= {"APP0"} and content.endswith(b"\xff\xd9")


def _fitted(image: Image.Image, fit: ImageFit) -> Image.Image:
    # Each family's own filter: SmolVLM takes squares by Lanczos, Qwen resizes bicubically.
    resample = Image.Resampling.LANCZOS if fit.square else Image.Resampling.BICUBIC
    return image.resize(fitted_size(image.width, image.height, fit), resample)
