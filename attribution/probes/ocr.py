"""Reading an image of a table with Tesseract. This needs the `ocr` extra.

Tesseract's own page analysis loses most lone digits and ruled cells. So the cells are found here, and it is given them
one below the other, dark on white. Other images are left alone, since nothing says which number belongs to which label.
"""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytesseract
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from ...core.errors import GproError, first_line
from ...data.images.pixels import shrunk
from .tables import UNREADABLE

Box = tuple[slice, slice]
Ink = NDArray[np.float32]

_LONGEST_SIDE = 1024
# In pixels: a larger area of one colour is background, and a longer straight line is a rule.
_LEAST_GROUND, _RULE = 150, 25
_FLAT, _CONTRAST = 8, 60  # Of 256 levels.
_MOST_CELLS = 200
_LETTER_HEIGHT, _LINE_HEIGHT = 26, 72  # As Tesseract is shown them.
_LEAST_CONFIDENCE = 60


def read_table(image: Image.Image) -> str:
    """A line for each row, with " | " between the cells. Empty if the image is no table."""
    grey = shrunk(image.convert("L"), (_LONGEST_SIDE, _LONGEST_SIDE))
    levels = np.asarray(grey, np.float32)
    areas = ndimage.label(ndimage.morphological_gradient(levels, 3) < _FLAT)[0]
    is_ground = (areas > 0) & (np.bincount(areas.ravel())[areas] > _LEAST_GROUND)
    if is_ground.mean() < 0.4:  # A photograph.
        return ""
    ink, rules = _ink(levels, is_ground)
    marks = ndimage.find_objects(ndimage.label(ink > _CONTRAST, np.ones((3, 3)))[0])
    if not (heights := [rows.stop - rows.start for rows, _ in marks if rows.stop - rows.start > 4]):
        return ""
    height = float(np.percentile(heights, 75))
    lines = _lines(_cells(ink > _CONTRAST, rules, height), height)
    if not _is_table(lines):
        return ""
    texts = iter(_recognise(ink, [cell for line in lines for cell in line], height))
    return "\n".join(" | ".join(next(texts) for _ in line) for line in lines)


def _ink(grey: Ink, is_ground: NDArray[np.bool_]) -> tuple[Ink, NDArray[np.bool_]]:
    """How far each pixel is from its background, dark or light, without the rules. And the upright rules."""
    nearest = ndimage.distance_transform_edt(~is_ground, return_distances=False, return_indices=True)
    ink = abs(grey - grey[tuple(nearest)])
    upright, level = (ndimage.grey_opening(ink, size) for size in ((_RULE, 1), (1, _RULE)))
    return ink - np.maximum(upright, level), upright > _CONTRAST / 2


def _cells(ink: NDArray[np.bool_], rules: NDArray[np.bool_], height: float) -> list[Box]:
    joined = ndimage.maximum_filter(ink, (3, round(1.2 * height))) & ~rules
    boxes = ndimage.find_objects(ndimage.label(joined)[0] * ink)
    return [box for box in boxes if box and box[0].stop - box[0].start > height / 2]


def _lines(cells: list[Box], height: float) -> list[list[Box]]:
    def middle(cell: Box) -> float:
        return float(cell[0].start + cell[0].stop) / 2

    lines: list[list[Box]] = []
    for cell in sorted(cells, key=middle):
        if not lines or middle(cell) - middle(lines[-1][0]) > height / 2:
            lines.append([])
        lines[-1].append(cell)
    return [sorted(line, key=lambda cell: cell[1].start) for line in lines]


def _is_table(lines: list[list[Box]]) -> bool:
    """Most of the cells are in rows of one length, and stand below each other."""
    lengths = Counter(len(line) for line in lines if len(line) > 1)
    if not lengths or sum(map(len, lines)) > _MOST_CELLS:
        return False
    length = max(lengths, key=lambda length: lengths[length])
    rows = [line for line in lines if len(line) == length]
    columns = list(zip(*rows, strict=True))
    is_aligned = all(
        max(cell[1].stop for cell in left) <= min(cell[1].start for cell in right) for left, right in pairwise(columns)
    )
    return len(rows) >= 3 and is_aligned and length * len(rows) >= 0.6 * sum(map(len, lines))


def _recognise(ink: Ink, cells: list[Box], height: float) -> list[str]:
    scale, crops = _LETTER_HEIGHT / height, []
    for rows, columns in cells:
        part = ink[max(rows.start - 1, 0) : rows.stop + 1, max(columns.start - 1, 0) : columns.stop + 1]
        crop = Image.fromarray((255 - 255 * part / part.max()).astype(np.uint8))
        size = max(round(crop.width * scale), 1), min(round(crop.height * scale), _LINE_HEIGHT)
        crops.append(crop.resize(size, Image.Resampling.BICUBIC))
    page = Image.new("L", (max(crop.width for crop in crops) + 2 * _LETTER_HEIGHT, _LINE_HEIGHT * len(crops)), 255)
    for place, crop in enumerate(crops):
        page.paste(crop, (_LETTER_HEIGHT, place * _LINE_HEIGHT + (_LINE_HEIGHT - crop.height) // 2))
    try:
        found = pytesseract.image_to_data(page, config="--psm 6", output_type=pytesseract.Output.DICT)
    except pytesseract.TesseractError as error:
        raise GproError(f"Tesseract failed. Install it again, with its English data ({first_line(error)})") from error
    words: list[list[str]] = [[] for _ in cells]
    for text, confidence, top, tall in zip(found["text"], found["conf"], found["top"], found["height"], strict=True):
        if text := text.strip(" |"):
            words[(top + tall // 2) // _LINE_HEIGHT].append(text if confidence >= _LEAST_CONFIDENCE else UNREADABLE)
    return [" ".join(cell) or UNREADABLE for cell in words]
