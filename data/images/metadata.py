"""Cutting out of an image file all that is not pixels: place, time, author, comments, profiles and thumbnails.

Each function keeps only what it knows to be needed, so an unknown kind of tag goes too.
"""

import re

from PIL import ExifTags, Image

_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"pHYs", b"IDAT", b"IEND"}
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
# Frames, coding tables, scans and restart intervals.
_JPEG_SEGMENTS = {*range(0xC0, 0xD0), *range(_START_OF_SCAN, 0xDE)}
# These two say how colours are coded. At these lengths they have no room for anything else.
_JPEG_HEADERS = (b"\xff\xe0\x00\x10JFIF\x00", b"\xff\xee\x00\x0eAdobe")


def only_pixels(content: bytes, orientation: int = 1) -> bytes | None:
    """A PNG or JPEG with its compressed pixels untouched; None for other formats. A JPEG keeps `orientation`."""
    if content.startswith(_PNG_START):
        return _png_pixels(content)
    return _jpeg_pixels(content, orientation) if content.startswith(_JPEG_START) else None


def _png_pixels(content: bytes) -> bytes:
    kept, place, name = [_PNG_START], len(_PNG_START), b""
    while place < len(content) and name != b"IEND":
        name, end = content[place + 4 : place + 8], place + 12 + int.from_bytes(content[place : place + 4])
        if name in _PNG_CHUNKS:
            kept.append(content[place:end])
        place = end
    return b"".join(kept)


def _jpeg_pixels(content: bytes, orientation: int) -> bytes:
    """Tags may also stand between the scans of a progressive file, and whole pictures after its end."""
    kept, marker = [_JPEG_START], _JPEG_MARKER.search(content, len(_JPEG_START))
    if orientation != 1:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        tags = exif.tobytes()
        kept.append(b"\xff\xe1" + (2 + len(tags)).to_bytes(2) + tags)
    while marker and (kind := marker[0][1]) != _END_OF_IMAGE:
        start = marker.start()
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        marker = _JPEG_MARKER.search(content, end)
        if kind == _START_OF_SCAN:
            end = marker.start() if marker else len(content)
        if kind in _JPEG_SEGMENTS or content.startswith(_JPEG_HEADERS, start):
            kept.append(content[start:end])
    return b"".join([*kept, b"\xff\xd9"])
