"""CSV, TSV and xlsx files as people save them: any usual delimiter, a title above the header, blank rows."""

import csv
import datetime
import itertools
import logging
import re
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.errors import GproError, RowError, first_line
from ..images.files import MAX_IMAGE_BYTES
from .cells import fold, is_filled
from .fields import Columns
from .records import rows_of
from .rows import DataRow, Positioned

if TYPE_CHECKING:
    from .sheet_pictures import SheetPictures

log = logging.getLogger(__name__)

HEADER_WITHIN_LINES = 30
MAX_WORKBOOK_BYTES = 1 << 30  # Once inflated.
_DELIMITERS = ",\t;|"
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)+"')
_COMMA_NUMBER = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+ ?%?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_POINT_DECIMAL = re.compile(r"-?\d+\.(\d{1,2}|\d{4,}) ?%?")


def _records(header: Sequence[Any], lines: Iterable[tuple[int, Sequence[Any]]]) -> Iterator[tuple[int, Any]]:
    names = list(map(fold, header))
    for position, cells in lines:
        filled = [number for number, cell in enumerate(cells) if is_filled(cell)]
        if not filled or (len(cells) == len(names) and all(map(_is_named, cells, names))):
            continue
        if filled[-1] >= len(header):
            yield position, RowError("more cells than columns", "put quotes around text that holds the delimiter")
        else:
            yield position, dict(zip(header, itertools.chain(cells, itertools.repeat(None)), strict=False))


def _is_named(cell: Any, name: str) -> bool:
    return not isinstance(cell, list) and fold(cell) == name


def read_delimited(path: Path, columns: Columns) -> Iterator[Positioned]:
    csv.field_size_limit(2 * MAX_IMAGE_BYTES)  # A cell may hold an image in base64.
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = list(itertools.islice(file, HEADER_WITHIN_LINES)) or [""]
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(top)
        for delimiter in _DELIMITERS
    ]
    skipped, delimiter, header = max(
        candidates, key=lambda found: (columns.found_in(found[2]), -found[0], len(found[2]))
    )
    columns.check(header, path.name)

    def lines(quoted: bool) -> Iterator[tuple[int, list[str]]]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            body = itertools.islice(file, skipped + 1, None)
            reader = csv.reader(
                body,
                delimiter=delimiter,
                skipinitialspace=True,
                strict=True,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            )
            position = skipped + 2
            try:
                for cells in reader:
                    yield position, cells
                    position = skipped + 2 + reader.line_num
            except csv.Error as error:  # An open quote swallows the rows after it, so none can be trusted.
                raise GproError(
                    f"{path.name} line {position} has a quote that is not closed or not doubled. Fix it and run again."
                ) from error

    quoted = delimiter != "\t" or _is_quoted(lines, len(header))
    rows = partial(rows_of, lambda: _records(header, lines(quoted)), columns, path.name)
    if delimiter != "," and _has_decimal_commas(path, rows()):
        return ((place, _with_decimal_points(row)) for place, row in rows())
    return rows()


def _is_quoted(lines: Callable[[bool], Iterator[tuple[int, list[str]]]], width: int) -> bool:
    """Many programs write a TSV with no quoting. Its quotes then break the rules, and each line is a whole row."""
    with suppress(GproError):
        deque(lines(True), maxlen=0)
        return True
    filled = (cells for _, cells in lines(False) if any(cells))
    return any(len(cells) < width or any(map(_QUOTED_CELL.fullmatch, cells)) for cells in filled)


def _has_decimal_commas(path: Path, rows: Iterable[Positioned]) -> bool:
    """A spreadsheet that avoids commas between cells may be using them as decimal marks."""
    answers = [(place, answer) for place, row in rows if isinstance(row, DataRow) for answer in row.answers]
    with_comma = [(place, answer) for place, answer in answers if _COMMA_NUMBER.fullmatch(answer)]
    if not with_comma or any(_POINT_DECIMAL.fullmatch(answer) for _, answer in answers):
        return False
    if all(_THOUSANDS.fullmatch(answer) for _, answer in with_comma):
        place, answer = with_comma[0]
        raise GproError(
            f"{path.name} line {place}: the answer {answer} could be {answer.replace(',', '')} or "
            f"{answer.replace(',', '.')}. Write such answers without the comma."
        )
    log.info("%s: reading commas in answers as decimal marks, as in %s.", path.name, with_comma[0][1])
    return True


def _with_decimal_points(row: DataRow | RowError) -> DataRow | RowError:
    if isinstance(row, RowError) or row.choices:
        return row
    pointed = (a.replace(".", "").replace(",", ".") if _COMMA_NUMBER.fullmatch(a) else a for a in row.answers)
    return replace(row, answers=tuple(pointed))


def read_workbook(path: Path, columns: Columns) -> Iterator[Positioned]:
    import openpyxl

    from .sheet_pictures import SheetPictures

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise GproError(f"{path.name} inflates to more than {MAX_WORKBOOK_BYTES >> 30} GB. Save it as CSV.")
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise GproError(f"{path.name} is not an xlsx workbook; save it as one ({first_line(error)})") from error
    try:
        headers = []
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some writers record a wrong size, which would hide rows.
            top = enumerate(sheet.iter_rows(max_row=HEADER_WITHIN_LINES, values_only=True), 1)
            number, cells = max(top, key=lambda line: columns.found_in(line[1]), default=(0, ()))
            headers.append((columns.found_in(cells), sheet, number, cells))
        found, sheet, number, header = max(headers, key=lambda candidate: candidate[0])
        columns.check(header, path.name)
        if len(rivals := [other.title for count, other, *_ in headers if count == found]) > 1:
            raise GproError(f"{path.name} has questions on several sheets ({', '.join(rivals)}). Save each apart.")
        with zipfile.ZipFile(path) as archive:
            try:
                pictures = SheetPictures(archive, sheet._worksheet_path)
            except (LookupError, ValueError, SyntaxError) as error:
                raise GproError(f"The pictures in {path.name} cannot be read. Save it again in Excel.") from error
            image_columns = [place for place, name in enumerate(header) if columns.holds_images(name)]

            def lines() -> Iterator[tuple[int, list[Any]]]:
                for place, cells in enumerate(sheet.iter_rows(min_row=number + 1, max_col=len(header)), number + 1):
                    yield place, _with_pictures(list(map(_as_typed, cells)), place, pictures, image_columns)

            yield from rows_of(lambda: _records(header, lines()), columns, path.name)
    finally:
        workbook.close()


def _with_pictures(cells: list[Any], row: int, pictures: "SheetPictures", image_columns: list[int]) -> list[Any]:
    """Each picture goes to the nearest image column. A path in that cell wins, since the picture may be a preview."""
    if not image_columns or not any(map(is_filled, cells)):
        return cells
    found: dict[int, list[bytes | RowError]] = defaultdict(list)
    for column, picture in pictures.in_row(row):
        found[min(image_columns, key=lambda place: abs(place + 1 - column))].append(picture)
    for place, files in found.items():
        if not is_filled(cells[place]) or isinstance(cells[place], RowError):  # Excel writes #VALUE! under a picture.
            cells[place] = files
    if (pictures.has_loose or row in pictures.touched) and not any(is_filled(cells[place]) for place in image_columns):
        cells[image_columns[0]] = RowError("missing image", "a picture may be meant for this row; put it in the cell")
    return cells


def _as_typed(cell: Any) -> Any:
    """A cell as its author saw it: 007, 3.10 and 25% are stored as 7, 3.1 and 0.25, with a format."""
    value, shown_as = cell.value, (cell.number_format or "").split(";")[0]
    if cell.data_type == "e":
        return RowError("spreadsheet error", f"{cell.coordinate} holds {value}")
    if isinstance(value, datetime.datetime):
        if "y" not in shown_as.lower():
            return RowError("cell turned into a date", f"format {cell.coordinate} as text and type it again")
        return value.date().isoformat() if value.time() == datetime.time() else value.isoformat(" ")
    if isinstance(value, datetime.time):
        return f"{value.hour}:{value:%M:%S}".removesuffix("" if "s" in shown_as else ":00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    percent = "%" if shown_as.endswith("%") else ""
    number = (Decimal(f"{value:.15g}" if isinstance(value, float) else value) * (100 if percent else 1)).normalize()
    whole, _, decimals = format(number, "f").partition(".")
    if padding := re.fullmatch(r"(0+)(?:\.(0+))?%?", shown_as):
        whole, decimals = whole.zfill(len(padding[1])), decimals.ljust(len(padding[2] or ""), "0")
    return whole + ("." + decimals if decimals else "") + percent
