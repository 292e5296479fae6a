import base64
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.drawing.image import Image as SheetImage
from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, TwoCellAnchor

from gpro_data import GproError
from gpro_data.core.errors import RowError
from gpro_data.core.records import Question
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.curation.curriculum.exports import EXPORTS
from gpro_data.curation.sources import staging
from gpro_data.data.images.pixels import decode_image, pixel_digest
from gpro_data.data.readers import files
from gpro_data.data.readers.fields import Columns
from gpro_data.data.readers.rows import DataRow, checked
from gpro_data.prompts.templates import builtin_template
from support.datasets import encoded, noise_image, picture, write_jsonl

PNG, OTHER_PNG = (encoded(noise_image(seed, (2, 2))) for seed in range(2))
BASE64 = base64.b64encode(PNG).decode()
PLAIN = {"question": "How many tiles are there?", "answer": "3", "image": "a.png"}


def rows_in(path, **columns):
    return [row for _, row in map(checked, files.read_own_file(path, Columns(columns)))]


@pytest.fixture
def read(tmp_path):
    return lambda *records, **columns: rows_in(write_jsonl(tmp_path / "rows.jsonl", records), **columns)


def chat(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": turn} for number, turn in enumerate(turns)]


def essentials(rows):
    return [row.reason if isinstance(row, RowError) else (row.question, *row.answers, *row.images) for row in rows]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {
                "messages": chat("<image>One?", "1", "Two?", "2", "Is <image> alike?", "no"),
                "images": ["a.png", "b.png"],
            },
            [("One?", "1", "a.png"), ("Two?", "2", "a.png"), ("<image>Is <image> alike?", "no", "a.png", "b.png")],
        ),
        (
            {"messages": chat("<image>One?", "1", "<image>Two?", "2"), "image": "a.png"},
            [("One?", "1", "a.png"), ("Two?", "2", "a.png")],
        ),
        ({"messages": chat("One?", "1", "Two?"), "image": "a.png"}, [("One?", "1", "a.png"), "empty answer"]),
        ({"Messages": json.dumps(chat("<img>a.png</img>\nOne?", "1"))}, [("One?", "1", "a.png")]),
        (
            {"messages": chat([{"type": "image", "image": "file:///a.png"}, {"type": "text", "text": "One?"}], "1")},
            [("One?", "1", "/a.png")],
        ),
        (
            {
                "messages": chat(
                    [{"type": "input_image", "image_url": BASE64}, {"type": "input_text", "text": "One?"}], "1"
                )
            },
            [("One?", "1", PNG)],
        ),
        (
            {"prompt": chat([{"type": "image"}, {"type": "text", "text": "One?"}]), "image": "a.png", "answer": 1},
            [("One?", "1", "a.png")],
        ),
        ({"problem": "One?", "solution": "<answer> 1 </answer>", "image": "a.png"}, [("One?", "1", "a.png")]),
        ({"messages": chat("One?\nAnswer the question using a single word or phrase.", "1")}, [("One?", "1")]),
        ({"messages": chat("Other?", "9"), **PLAIN}, [tuple(PLAIN.values())]),
        (
            {"question": "Is <image 2> in <image 1>?", "answer": "no", "image_1": "a.png", "image_2": "b.png"},
            [("Is <image> in <image>?", "no", "b.png", "a.png")],
        ),
        (
            {"question": "Is <image 1> all of <image 1>?", "answer": "no", "Image 1": "a.png"},
            [("Is image 1 all of image 1?", "no", "a.png")],
        ),
    ],
)
def test_a_record_gives_a_row_for_each_question(read, record, expected):
    assert essentials(read(record)) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("<image>One?", "1")},
        {"messages": chat("<image><image>One?", "1"), "images": ["a.png"]},
        {"messages": chat("One?", "1"), "file_name": "a.jpg"},
        {"messages": chat([{"type": "image"}, {"type": "text", "text": "One?"}], "1")},
        {"question": "Is <image 1> like <image 2>?", "answer": "no", "image_1": "a.png", "image_2": None},
        {"question": "<image>One?", "answer": "1", "image": None},
        PLAIN | {"image": "", "img_file": "a.png"},
    ],
)
def test_a_row_that_names_an_image_is_never_asked_without_it(read, record):
    assert essentials(read(record)) == ["missing image"]


@pytest.mark.parametrize(
    "reply",
    [
        "Two rows of three make \\boxed{\\frac{12}{2}}.",
        "<think>Two rows of three tiles.</think>\n\\frac{12}{2}",
        "I see two rows of three.\n### The final answer is:\n\\frac{12}{2}",
        "I see two rows of three. Therefore, the answer is **\\frac{12}{2}**.",
    ],
)
def test_a_worked_reply_gives_the_gold_and_the_solution(read, reply):
    (row,) = read({"messages": chat("How many?", reply)})
    assert (row.answers, row.solution) == (("\\frac{12}{2}",), reply)


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("Answer: 7", ["7"]),
        ("**Final answer:** 3.5", ["3.5"]),
        ("答案是7。", ["7"]),
        ("There are 7 tiles.", ["7"]),
        ("<ANSWER>The answer is -2</ANSWER>", ["-2"]),
        ("['a b' 'c']", ["a b", "c"]),
        ("[{'answer': 'x'}, {'answer': 'x'}, {'answer': 'y'}]", ["x"]),
        (["no"] * 3 + ["yes"] * 7, ["yes"]),
        (["tan", *["beige"] * 3, *["brown"] * 6], ["brown", "beige"]),
        (["Paris", "paris", "the capital"], ["Paris", "paris", "the capital"]),
    ],
)
def test_a_gold_as_others_write_it(read, cell, answers):
    (row,) = read(PLAIN | {"answer": cell})
    assert (list(row.answers), row.solution) == (answers, None)


@pytest.mark.parametrize(
    "gold", ["[1, 2]", "\\boxed{3}", "\\boxed{1} and also \\boxed{2}", "This is Us", "Acme Inc.", "a|b"]
)
def test_a_row_that_was_read_rightly_stays_as_it_is(read, gold):
    (row,) = read(PLAIN | {"answer": gold, "hint": "It is 3.", "a": "5", "b": "8"})
    assert row == DataRow(PLAIN["question"], (gold,), ("a.png",))


def test_a_grader_of_ones_own_gets_whole_sentences():
    record = PLAIN | {"answer": "There are seven tiles in the picture."}
    (row,) = Columns({}, keep_sentences=True).rows(record)
    assert checked((1, row), own_grader=True)[1].answers == (record["answer"],)


@pytest.mark.parametrize(
    ("change", "question", "choices", "gold"),
    [
        ({"options": ["A) x", "B) y"], "answer": "B) y"}, "Q?", ("x", "y"), "y"),
        ({"options": ["A:B", "B:C"]}, "Q?", ("A:B", "B:C"), "B"),
        (
            {"question": "Q? Options: (A) x (B) y\nBe brief.", "options": ["A. x", "B. y"]},
            "Q?\nBe brief.",
            ("x", "y"),
            "B",
        ),
        ({"Option A": "x", "Option B": "", "Option C": "z", "answer": "C"}, "Q?", ("x", "z"), "B"),
        ({"question": "<image>\nQ?", "A": "x", "B": "y", "hint": "Look."}, "Hint: Look.\nQ?", ("x", "y"), "B"),
    ],
)
def test_options_are_shown_once(read, change, question, choices, gold):
    (row,) = read(PLAIN | {"question": "Q?", "answer": "B"} | change)
    assert (row.question, row.choices, row.answers) == (question, choices, (gold,))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("2|1|3", 1), ("cat|dog", 0)], ["B", "A"]),
        ([("2|1|3", 1), ("cat|dog", 2)], ["A", "B"]),
        ([("2|1|3", 1), ("0|2", 0)], ["1", "0"]),
        ([("2 cm|1 cm", 1), ("two|one", 2)], ["1", "2"]),
        ([("12|15", 15), ("cat|dog", 0)], ["15", "answer is not an option"]),
        ([("cat|dog", 0), ("cat|dog", 2)], ["answer is not an option"] * 2),
        ([("2|1|3", 1), ("cat|dog", 1)], ["ambiguous answer index", "answer is not an option"]),
    ],
)
def test_the_whole_file_decides_whether_a_number_is_an_index(read, rows, expected):
    found = read(*(PLAIN | {"choices": choices, "answer": gold} for choices, gold in rows))
    assert [row.reason if isinstance(row, RowError) else row.answers[0] for row in found] == expected


@pytest.mark.parametrize("delimiter", "\t;,")
def test_a_benchmarks_table_as_a_spreadsheet_saves_it(tmp_path, delimiter):
    lines = ["My benchmark", "", "Index|Question|a|b|Answer|Image", "7|One?|x|y|A|8", "|||||", f"8|Two?|x|y|B|{BASE64}"]
    (tmp_path / "dev.csv").write_bytes("\r\n".join(lines).replace("|", delimiter).encode("utf-8-sig"))
    rows = rows_in(tmp_path / "dev.csv")
    assert essentials(rows) == [("One?", "A", PNG), ("Two?", "B", PNG)]
    assert rows[0].layouts == ("option columns", "images by row index")


def test_a_quoted_tsv_with_one_bad_quote_is_not_taken_for_an_unquoted_one(tmp_path):
    (tmp_path / "rows.tsv").write_text('question\tanswer\timage\n"Is ""a"" one?"\t1\ta.png\n"Open\t1\ta.png\n')
    with pytest.raises(GproError, match="line 3 has a quote"):
        rows_in(tmp_path / "rows.tsv")


def test_pasted_pictures_go_to_the_rows_that_they_cover(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for line in (["question", "answer", "image"], *([f"{number}?", "1"] for number in range(2, 8))):
        sheet.append(line)
    dragged = TwoCellAnchor(_from=AnchorMarker(col=1, row=0, rowOff=180_000), to=AnchorMarker(col=3, row=2, rowOff=900))
    tall = TwoCellAnchor(_from=AnchorMarker(col=2, row=5), to=AnchorMarker(col=3, row=7))
    for content, anchor in ((PNG, dragged), (OTHER_PNG, "C4"), (PNG, tall)):
        sheet.add_image(SheetImage(io.BytesIO(content)), anchor)
    sheet.merge_cells("C4:C5")
    workbook.save(tmp_path / "rows.xlsx")
    found = [row.reason if isinstance(row, RowError) else row.images for row in rows_in(tmp_path / "rows.xlsx")]
    assert found == [(PNG,), (), (OTHER_PNG,), (OTHER_PNG,), (PNG,), "missing image"]


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_reads_back_as_the_rows_that_it_came_from(tmp_path, name):
    one, two = (picture(noise_image(seed)) for seed in range(2))
    questions = [
        Question("Which pet?", ("B",), ("cat", "dog"), (one,)),
        Question("How many in both?", ("4",) if name == "easyr1" else ("4", "a few"), (), (one, two)),
        Question("Is <image> like <image> here?", ("no",), (), (two, one)),
        Question("What is 1 + 1?", ("2",)),
    ]
    ask = AskSettings(
        prompt=builtin_template("think"), max_new_tokens=9, image_fit=ImageFit(max_pixels=10**6, multiple=28)
    )
    about = {"sample_id": "s", "source": "mine", "kind": "solved", "split": "train", "index": 0}
    rows = [EXPORTS[name].row(question, ask, about) for question in questions]
    pq.write_table(pa.Table.from_pylist(rows, EXPORTS[name].schema), tmp_path / "train.parquet")
    for row, question in zip(rows_in(tmp_path / "train.parquet"), questions, strict=True):
        assert (row.question, row.answers, row.choices) == (question.text, question.answers, question.choices)
        assert [pixel_digest(decode_image(image)) for image in row.images] == [p.digest for p in question.pictures]


def test_batches_of_large_images_are_bounded_by_bytes(tmp_path, monkeypatch):
    rows = [PLAIN | {"image": bytes([number]) * 1000} for number in range(100)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    read_at_once, arrow_records = [], files.arrow_records
    monkeypatch.setattr(files, "arrow_records", lambda batch: read_at_once.append(len(batch)) or arrow_records(batch))
    for module in (files, staging):
        monkeypatch.setattr(module, "BATCH_BYTES", 5000)
    batches = list(staging._batches(files.read_own_file(tmp_path / "rows.parquet", Columns({}))))
    assert max(read_at_once) <= 5 and list(map(len, batches)) == [20] * 5
