import json
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.core.settings import ImageFit
from gpro_data.data.images.pixels import prepare_image
from gpro_data.evaluation.eval_sets import own_eval_set
from gpro_data.grading import grade
from gpro_data.prompts.templates import builtin_template, student_message
from gpro_data.store.database import Store
from gpro_data.store.sources import QuestionMaker
from support.datasets import write_jsonl

FIELD = Path(__file__).parents[1] / "field"
CASES = sorted(path.parent.name for path in FIELD.glob("*/expected.json"))
QWEN = ImageFit(max_pixels=1280 * 28 * 28, multiple=28)


def questions_in(file, **options):
    return [item.question for item in own_eval_set(str(file), {}, None, Layout.at(None), **options).items]


def squares_in(image):
    middle = np.asarray(image.convert("L"), int)[image.height // 2]
    return sum(differs for differs, _ in groupby(abs(middle - middle[-1]) > 60))


@pytest.mark.parametrize("case", CASES)
def test_a_file_from_the_field_reads_as_expected(case):
    expected = json.loads((FIELD / case / "expected.json").read_text())
    file, options = FIELD / case / expected["file"], {}
    if case in ("answer-index-ambiguous", "image-folder"):
        with pytest.raises(gpro_data.GproError, match=expected["refusal"]["names"]):
            questions_in(file)
        if expected["refusal"]["required"]:
            return
        options = {"image_root": FIELD / case / "pictures"}
    for question, row in zip(questions_in(file, **options), expected["rows"], strict=True):
        parts = student_message(builtin_template("plain"), question).parts()
        shown = "".join(part for part in parts if isinstance(part, str))
        assert all(text in shown for text in row["question_contains"])
        assert not any(text in shown for text in ["<image", *row.get("question_lacks", [])])
        assert [choice for choice in question.choices if choice != "<image>"] == (row["choices"] or [])
        assert all(shown.count(f". {choice}") == 1 for choice in row["choices"] or [])
        assert [answer.casefold() for answer in question.answers] == [answer.casefold() for answer in row["answers"]]
        for response in row["right"] + row["wrong"]:
            verdict = grade(response, question.answers, choices=question.choices, question=question.text)
            assert verdict.correct == (response in row["right"])
        images = [prepare_image(picture, QWEN) for picture in question.pictures]
        assert list(map(squares_in, images)) == row["squares"]
        assert all(max(image.size) <= 200 * min(image.size) for image in images)


def test_ingest_remembers_the_image_root_names_the_layout_and_agrees_with_evaluate(tmp_path, query):
    turns = ["<image>How many?", "2", "Which colour?", "Navy", "<image>And now?", "4"]
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(turns)]
    records = [{"image": "navy2.png", "conversations": turns[:4]}, {"image": "navy4.png", "conversations": turns[4:]}]
    data = write_jsonl(tmp_path / "rows.jsonl", records[:1])
    with pytest.raises(gpro_data.GproError, match="--image-root"):
        gpro_data.ingest([data])
    gpro_data.ingest([data], image_root=FIELD / "image-folder/pictures")
    write_jsonl(data, records)
    (summary,) = gpro_data.ingest()
    assert (summary.layout, summary.kept) == ("LLaVA conversations", 3)
    assert query("SELECT position, id FROM samples ORDER BY 1") == [(1, "1#1"), (2, "1#2"), (3, None)]
    store = Store(Layout.at(None))
    mined = list(map(QuestionMaker(store), store.rows("FROM samples ORDER BY position")))
    assert mined == questions_in(data)
    assert [squares_in(prepare_image(question.pictures[0], QWEN)) for question in mined] == [2, 2, 4]


def test_an_image_that_format_2_read_as_blank_gets_its_real_digest(query):
    data = FIELD / "white-on-transparent/icons.jsonl"
    gpro_data.ingest([data])
    right = query("SELECT sample_id FROM samples ORDER BY 1")
    with Store(Layout.at(None)).open() as database:
        database.execute(
            "UPDATE image_files SET stamp = 'format 2', digest = 'blank'; UPDATE sources SET fingerprint = 'old'"
        )
    gpro_data.ingest([data])
    assert query("SELECT sample_id FROM samples ORDER BY 1") == right
