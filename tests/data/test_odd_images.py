import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gpro_data.core.errors import RowError
from gpro_data.core.records import Picture
from gpro_data.core.settings import ImageFit
from gpro_data.data.images.pixels import (
    decode_image,
    image_to_send,
    image_to_share,
    pixel_digest,
    prepared_size,
    shrunk,
)
from support.datasets import encoded, noise_image, picture

QWEN = ImageFit(max_pixels=1280 * 28 * 28, multiple=28)


@pytest.mark.parametrize(
    ("values", "kind", "shown"),
    [
        ([0, 1], "uint16", [0, 255]),
        ([32_768, 33_000], "uint16", [0, 255]),
        ([-1000, 0, 3000], "int32", [0, 64, 255]),
        ([np.nan, -0.5, 0.5, np.inf], "float32", [0, 0, 255, 255]),
        # These three could always be seen, and keep their pixels.
        ([10 * 257, 200 * 257], "uint16", [10, 200]),
        ([10, 200], "int32", [10, 200]),
        ([10, 200], "float32", [10, 200]),
    ],
)
def test_deep_pixels_can_be_seen(values, kind, shown):
    image = decode_image(encoded(Image.fromarray(np.array([values], kind)), "TIFF"))
    assert np.asarray(image)[0, :, 0].tolist() == shown


def test_twelve_bit_colour_is_sent_bright():
    def chunk(name, body):
        return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)

    line = b"\0" + struct.pack(">6H", 0, 0, 0, 4095, 4095, 4095) * 28
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 56, 56, 16, 2, 0, 0, 0), b"IDAT": zlib.compress(line * 56), b"IEND": b""}
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks, chunks.values()))
    sent = Image.open(io.BytesIO(image_to_send(Picture("", lambda: content), QWEN)[1]))
    assert sent.getextrema() == ((0, 255),) * 3


@pytest.mark.parametrize(("ink", "ground"), [((250, 245, 240, 255), 0), ((0, 0, 0, 20), 255), ((200, 0, 0, 255), 255)])
def test_only_a_pale_drawing_gets_a_black_ground(ink, ground):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), ink)
    assert decode_image(encoded(image)).getpixel((0, 0)) == (ground,) * 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0junk and more junk", b"Exif\0\0II*\0\xff\xff", b"Exif\0\0MM\0*\0\0\0\x08\0\x09"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unreadable_exif_leaves_the_pixels_usable(format, exif):
    content = encoded(noise_image(0), format, exif=exif)
    digest = pixel_digest(decode_image(encoded(noise_image(0), format)))
    assert pixel_digest(decode_image(content)) == digest
    assert pixel_digest(decode_image(image_to_share(Picture(digest, lambda: content)))) == digest


def test_a_cut_avif_rejects_only_its_row():
    with pytest.raises(RowError):
        decode_image(encoded(noise_image(0), "AVIF", speed=10)[:-200])


@pytest.mark.parametrize("size", [(8000, 40), (30, 9000), (60_000, 3)])
def test_a_sliver_is_padded_within_the_budget(size):
    sliver = picture(Image.new("RGB", size))
    sent = Image.open(io.BytesIO(image_to_send(sliver, QWEN)[1]))
    assert max(sent.size) <= 200 * min(sent.size) and sent.width * sent.height <= QWEN.max_pixels
    assert sent.size == prepared_size(sliver, QWEN) and sent.getextrema() == ((0, 255),) * 3


@pytest.mark.parametrize(
    ("size", "expected"), [((3000, 1), (100, 1)), ((1, 3000), (1, 50)), ((400, 100), (100, 25)), ((9, 7), (9, 7))]
)
def test_a_shrunk_image_fits_its_box_and_keeps_some_pixels(size, expected):
    assert shrunk(Image.new("RGB", size), (100, 50)).size == expected
