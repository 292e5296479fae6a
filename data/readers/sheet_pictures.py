"""The pictures on an xlsx sheet: those pasted over its cells, and those that Excel placed in them.

openpyxl does not know the second kind, and drops any of the first that it cannot open, so their places are read here.
"""

import zipfile
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries
from openpyxl.xml.constants import REL_NS
from openpyxl.xml.functions import fromstring, iterparse

from ...core.errors import RowError

_EMU_PER_POINT = 12_700
_DEFAULT_ROW_POINTS = 15
_RICH_VALUE_RELATIONS = "xl/richData/richValueRel.xml"


class SheetPictures:
    """Rows and columns count from 1.

    `touched` has the rows that a picture reaches into from another row. `has_loose` says that one has no row at all.
    """

    def __init__(self, archive: zipfile.ZipFile, sheet_path: str) -> None:
        self._archive = archive
        self._names = {name.lstrip("/"): name for name in archive.namelist()}
        self._rows: dict[int, list[tuple[int, str | None]]] = defaultdict(list)
        self._heights: dict[int, float] = defaultdict(lambda: _DEFAULT_ROW_POINTS * _EMU_PER_POINT)
        self.touched: set[int] = set()
        self.has_loose = False
        if any(name.startswith("xl/media/") for name in self._names):
            self._read_sheet(sheet_path)

    def in_row(self, row: int) -> Iterator[tuple[int, bytes | RowError]]:
        """Each picture's column and file, from left to right."""
        for column, path in sorted(self._rows.get(row, ()), key=lambda picture: picture[0]):
            if path in self._names:
                yield column, self._archive.read(self._names[path])
            else:
                yield column, RowError("missing image", "the workbook only links to its picture; paste the picture in")

    def _read_sheet(self, path: str) -> None:
        in_cells, merged, drawings = self._rich_pictures(), [], []
        with self._archive.open(path) as file:
            for _, element in iterparse(file):
                tag = element.tag.rpartition("}")[2]
                if tag == "c" and element.get("vm") in in_cells:
                    row, column = coordinate_to_tuple(element.get("r"))
                    self._rows[row].append((column, in_cells[element.get("vm")]))
                elif tag == "row" and element.get("ht") and element.get("r"):
                    self._heights[int(element.get("r"))] = float(element.get("ht")) * _EMU_PER_POINT
                elif tag == "mergeCell":
                    merged.append(range_boundaries(element.get("ref")))
                elif tag == "drawing":
                    drawings.append(self._targets(path)[element.get(f"{{{REL_NS}}}id")])
                element.clear()
        for drawing in drawings:
            self._read_drawing(drawing)
        for left, top, right, bottom in merged:  # One picture for several questions.
            rows = range(top, bottom + 1)
            shared = [picture for row in rows for picture in self._rows.get(row, ()) if left <= picture[0] <= right]
            for row in rows if shared else ():
                self._rows[row] = [each for each in self._rows[row] if each not in shared] + shared

    def _read_drawing(self, path: str) -> None:
        targets = self._targets(path)
        for anchor in self._xml(path):
            files = [targets.get(blip.get(f"{{{REL_NS}}}embed", "")) for blip in anchor.iterfind(".//{*}pic//{*}blip")]
            if not files:
                continue
            if (start := anchor.find(".//{*}from")) is None:
                self.has_loose = True
                continue
            # A picture that was dragged into place often starts just above its row, or ends just below.
            row = self._row_at(start, beyond=2 / 3)
            self._rows[row] += [(int(start.findtext("{*}col", "0")) + 1, file) for file in files]
            if (end := anchor.find(".//{*}to")) is not None:
                self.touched.update(range(row, min(self._row_at(end, beyond=1 / 3), row + 1000)))

    def _row_at(self, corner: Element, beyond: float) -> int:
        """The corner's row, or the next if it lies beyond this share of the row's height."""
        row = int(corner.findtext("{*}row", "0")) + 1
        return row + (int(corner.findtext("{*}rowOff", "0")) > beyond * self._heights[row])

    def _rich_pictures(self) -> dict[str, str | None]:
        """By a cell's `vm`, which leads to a metadata block, a rich value, a relation, and so to the file."""
        if _RICH_VALUE_RELATIONS not in self._names:
            return {}
        targets, metadata = self._targets(_RICH_VALUE_RELATIONS), self._xml("xl/metadata.xml")
        files = [targets.get(each.get(f"{{{REL_NS}}}id", "")) for each in self._xml(_RICH_VALUE_RELATIONS)]
        structures = [[key.get("n") for key in each] for each in self._xml("xl/richData/rdrichvaluestructure.xml")]
        values = self._xml("xl/richData/rdrichvalue.xml")
        blocks = metadata.findall("{*}futureMetadata[@name='XLRICHVALUE']/{*}bk//{*}rvb")
        pictures = {}
        for number, entry in enumerate(metadata.iterfind("{*}valueMetadata/{*}bk/{*}rc"), 1):
            value = values[int(blocks[int(entry.attrib["v"])].attrib["i"])]
            keys = dict(zip(structures[int(value.attrib["s"])], value.iterfind("{*}v"), strict=False))
            if (relation := keys.get("_rvRel:LocalImageIdentifier")) is not None:
                pictures[str(number)] = files[int(relation.text or "")]
        return pictures

    def _xml(self, path: str) -> Element:
        root: Element = fromstring(self._archive.read(self._names[path]))
        return root

    def _targets(self, path: str) -> dict[str, str]:
        if (relations := self._names.get(get_rels_path(path))) is None:
            return {}
        return {each.Id: each.Target.lstrip("/") for each in get_dependents(self._archive, relations)}
