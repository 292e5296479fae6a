import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from gpro_data.core.errors import RowError
from gpro_data.core.settings import ImageFit
from gpro_data.data.images import decode_image, fitted_size, pixel_digest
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
