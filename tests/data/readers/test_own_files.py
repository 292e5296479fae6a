import base64
import csv
import datetime
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpro_data import GproError
from gpro_data.core.errors import RowError
from gpro_data.data.readers.fields import Columns
from gpro_data.data.readers.files import read_own_file
from support.datasets import encoded, noise_image

CLEAN = "question,answer,image\nWhich agent?,007,img/a.png\nWhich version?,3.10,img/b.png\n"
EXPECTED = [("Which agent?", ("007",), ("img/a.png",)), ("Which version?", ("3.10",), ("img/b.png",))]
RECORDS = [{"question": question, "answer": answer, "image": image} for question, (answer,), (image,) in EXPECTED]


@pytest.fixture
def read(tmp_path):
    def read_file(name, content=None, **columns):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_own_file(tmp_path / name, Columns(columns)))

    return read_file


def essentials(rows):
    return [row.reason if isinstance(row, RowError) else (row.question, row.answers, row.images) for _, row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("mac.CSV", CLEAN.replace("\n", "\r")),
        ("semicolons.csv", "sep=;\n" + CLEAN.replace(",", ";")),
        ("tabs.tsv", CLEAN.replace(",", "\t")),
        ("header.csv", CLEAN.replace("question,answer,image", " Question , ANSWER,Image")),
        ("title.csv", "My questions, for the answer key,\n,,\n\n" + CLEAN + ",,\n\n"),
        ("windows.csv", CLEAN.replace("/", "\\")),
        ("pasted.csv", CLEAN.replace(" ", "\xa0")),
        ("spare.csv", CLEAN.replace("\n", ",,\n")),
        ("lines.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)).replace('"3.10"', "3.10")),
        ("lines.json", "\n".join(map(json.dumps, RECORDS))),
        ("array.json", json.dumps(RECORDS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS})),
        ("keyed.json", json.dumps(dict(enumerate(RECORDS)))),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(read, name, content):
    assert essentials(read(name, content)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("utf16.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("ansi.csv", (CLEAN + "Café?,1,a.png").encode("cp1252"), "not UTF-8"),
        ("quote.csv", CLEAN + '"Open,1,a.png\nNext,2,b.png\n', "line 4 has a quote"),
        ("twice.csv", "question,answer,Answer,image\n", "two columns"),
        ("typo.csv", CLEAN.replace("image", "img"), "--column image="),
        ("either.csv", "question;answer;image\nHow many?;4,912;a.png", "4912 or 4.912"),
        ("cut.json", json.dumps(RECORDS)[:-9], "Fix line 1"),
        ("columns.json", json.dumps({name: {"0": "x"} for name in RECORDS[0]}), "by column"),
        ("array.jsonl", json.dumps(RECORDS, indent=1), "name the file .json"),
        ("text.xlsx", CLEAN, "not an xlsx"),
        ("text.parquet", CLEAN, "not a whole Parquet"),
    ],
)
def test_an_unreadable_or_ambiguous_file_names_the_cause(read, name, content, cause):
    with pytest.raises(GproError, match=cause):
        read(name, content)


def test_decimal_commas_are_read_where_the_file_shows_that_it_uses_them(read):
    rows = read("german.csv", "question;answer;image\nA?;3,5;a.png\nB?;4,912;a.png\nC?;1.200,50;a.png")
    assert [row.answers[0] for _, row in rows] == ["3.5", "4.912", "1200.50"]


def test_a_bad_line_keeps_its_position_and_the_rest_go_on(read):
    lines = ['{"question": "cut', json.dumps(RECORDS[0]), "", "[1]", json.dumps(RECORDS[1])]
    rows = read("rows.jsonl", "\n".join(lines))
    assert [position for position, _ in rows] == [1, 2, 4, 5]
    assert essentials(rows) == ["broken JSON", EXPECTED[0], "not a JSON object", EXPECTED[1]]
    rows = read("rows.csv", CLEAN + '"Two\nlines?",1,a.png\nOne, or two?,1,a.png\n')
    assert [(position, isinstance(row, RowError)) for position, row in rows[2:]] == [(4, False), (6, True)]


def test_a_workbooks_cells_read_as_they_are_shown(read, tmp_path):
    cells = [
        (7, "000", "007"),
        (3.1, "0.00", "3.10"),
        (0.25, "0%", "25%"),
        (0.1 + 0.2, "General", "0.3"),
        (2.345, "0.0", "2.345"),
        (4000, "#,##0", "4000"),
        (True, "General", "true"),
        (datetime.datetime(2020, 3, 4), "yyyy-mm-dd", "2020-03-04"),
        (datetime.time(3, 44), "h:mm", "3:44"),
        (datetime.datetime(2026, 1, 5), "d-mmm", "cell turned into a date"),
        ("#DIV/0!", "General", "spreadsheet error"),
    ]
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the questions"])
    sheet = workbook.create_sheet("Rows")
    for line in (["A title"], [], ["Question", "Answer", "Image"]):
        sheet.append(line)
    for value, shown_as, _ in cells:
        sheet.append(["What?", value, "a.png"])
        sheet.cell(sheet.max_row, 2).number_format = shown_as
    workbook.save(tmp_path / "rows.xlsx")
    found = [row.reason if isinstance(row, RowError) else row.answers[0] for _, row in read("rows.xlsx")]
    assert found == [expected for *_, expected in cells]


def test_parquet_numbers_and_embedded_images(read, tmp_path):
    content = encoded(noise_image(0))
    columns = {
        "question": ["A?", "B?"],
        "answer": pa.array([36.9, 4.0], pa.float32()),
        "images": [[{"bytes": content, "path": None}]] * 2,
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    assert essentials(read("rows.parquet")) == [("A?", ("36.9",), (content,)), ("B?", ("4",), (content,))]


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_an_image_in_base64(prefix):
    content = encoded(noise_image(0, (2, 2)))
    assert Columns({}).row({"image": prefix + base64.b64encode(content).decode()}).images == (content,)


@pytest.mark.parametrize(
    "cell",
    [["a b", "3.10"], {"B": "3.10", "A": "a b"}, '["a b", 3.10]', "['a b', '3.10']", "['a b' '3.10']", "a b | 3.10"],
)
def test_a_list_in_a_cell(cell):
    assert Columns({}).row({"Options": cell}).choices == ("a b", "3.10")


def test_columns_can_be_renamed_or_absent(read):
    rows = read("rows.csv", "Prompt,gold,question\nWhy?,1,ignored", question="prompt", answer="GOLD", image="")
    assert essentials(rows) == [("Why?", ("1",), ())]


@given(text=st.text(st.sampled_from('ab ,;"\n\t|é图'), min_size=1).filter(str.strip), delimiter=st.sampled_from(",;\t"))
def test_any_text_survives_a_spreadsheet(tmp_path_factory, text, delimiter):
    buffer, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "rows.csv"
    csv.writer(buffer, delimiter=delimiter).writerows([["question", "answer", "image"], [text, "1", "a.png"]])
    path.write_bytes(buffer.getvalue().encode())
    assert essentials(read_own_file(path, Columns({}))) == [(text.strip(), ("1",), ("a.png",))]
