import hashlib
import io

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from gpro_data.core.errors import RowError
from gpro_data.core.records import Picture
from gpro_data.core.settings import ImageFit
from gpro_data.data.images.pixels import decode_image, fitted_size, image_to_send, image_to_share, pixel_digest
from support.datasets import encoded, noise_image

QWEN = ImageFit(max_pixels=1280 * 28 * 28, multiple=28)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(mode):
    content = encoded(Image.new(mode, (4, 4)), **({"transparency": 0} if mode == "P" else {}))
    assert decode_image(content).getpixel((0, 0)) == (255, 255, 255)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(encoded(noise_image(0, (8, 4)), "JPEG", exif=exif)).size == (4, 8)


def test_sixteen_bit_greys_keep_their_shade():
    assert decode_image(encoded(Image.new("I;16", (2, 2), 128 * 257))).getpixel((0, 0)) == (128, 128, 128)


def test_the_digest_is_of_the_pixels_and_not_the_file():
    digests = {pixel_digest(decode_image(encoded(noise_image(0), format))) for format in ("PNG", "BMP")}
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"password=hunter2", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(noise_image(0))[:-900], "broken image"),
        (encoded(noise_image(0), "JPEG")[:-300], "broken image"),
        (encoded(Image.new("1", (9000, 9000))), "oversized image"),
    ],
    ids=["text", "postscript", "truncated png", "truncated jpeg", "too many pixels"],
)
def test_a_bad_image_names_its_fault(content, reason):
    with pytest.raises(RowError) as caught:
        decode_image(content)
    assert caught.value.reason == reason


@given(st.integers(1, 6000), st.integers(1, 6000))
def test_sizes_follow_qwens_own_rule(width, height):
    assume(max(width, height) <= 200 * min(width, height))
    assert fitted_size(width, height, QWEN) == smart_resize(height, width)[::-1]


@given(st.integers(1, 100_000), st.integers(1, 40))
def test_even_a_sliver_stays_in_budget(width, height):
    fitted = fitted_size(width, height, QWEN)
    assert 0 < fitted[0] * fitted[1] <= QWEN.max_pixels


def tagged(format, mode, orientation):
    """With a secret wherever the format has room for one."""
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({ExifTags.Base.Artist: "SECRET", ExifTags.Base.Orientation: orientation})
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "SECRET"}
    notes.add_text("Author", "SECRET", zip=True)
    notes.add(b"prIv", b"SECRET", after_idat=True)
    tags = {"exif": exif.tobytes(), "xmp": b"SECRET", "comment": b"SECRET", "icc_profile": b"SECRET", "pnginfo": notes}
    content = encoded(noise_image(0, (56, 84)).convert(mode), format, progressive=True, **tags)
    if format == "JPEG":
        last_scan = content.rindex(b"\xff\xda")
        content = content[:last_scan] + b"\xff\xfe\x00\x08SECRET" + content[last_scan:]
    return content + b"SECRET\xff\xd9"


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "kind", ["JPEG RGB", "JPEG CMYK", "PNG RGB", "PNG P", "PNG LA", "WEBP RGB", "GIF P", "TIFF RGB"]
)
def test_a_shared_or_sent_image_keeps_its_pixels_and_loses_its_tags(kind, orientation):
    content = tagged(*kind.split(), orientation)
    picture = Picture(pixel_digest(decode_image(content)), lambda: content)
    shared = image_to_share(picture)
    for file in (shared, image_to_send(picture, QWEN)[1]):
        opened = Image.open(io.BytesIO(file))
        opened.load()
        assert "SECRET" not in f"{file} {opened.info}" and set(opened.getexif()) <= {ExifTags.Base.Orientation}
        assert pixel_digest(decode_image(file)) == picture.digest
    assert "JPEG" not in kind or len(shared) < len(content)


def test_a_picture_after_the_end_of_a_jpeg_is_not_sent():
    content = encoded(noise_image(0), "JPEG") + b"SECRET\xff\xd9"
    assert b"SECRET" not in image_to_send(Picture("", lambda: content), QWEN)[1]


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("P", {"transparency": 3}), ("L", {"transparency": 99})])
def test_working_in_strips_gives_the_digest_of_the_whole(monkeypatch, mode, options):
    content = encoded(noise_image(0).convert(mode), **options)
    whole = Image.alpha_composite(Image.new("RGBA", (56, 56), "white"), Image.open(io.BytesIO(content)).convert("RGBA"))
    monkeypatch.setattr("gpro_data.data.images.pixels._PIXELS_PER_STRIP", 300)
    expected = hashlib.sha256(b"(56, 56)" + whole.convert("RGB").tobytes()).hexdigest()[:24]
    assert pixel_digest(decode_image(content)) == expected
