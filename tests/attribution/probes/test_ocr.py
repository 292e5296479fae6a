import io
import os

import pytest
from PIL import Image

import gpro_data
from gpro_data.attribution.probes.ocr import read_table
from gpro_data.data.charts import draw_chart, invent_charts
from support.chat_server import completion
from support.datasets import noise_image, write_jsonl
from support.tables import table_image

ROWS = [("Fruit", "Price", "Stock"), ("pear", "$2.57", "7"), ("plum", "$4.10", "1,250"), ("fig", "$1.20", "3")]


def test_a_ruled_table_is_read_with_its_lone_digits_and_light_header():
    assert read_table(table_image(ROWS)) == "\n".join(" | ".join(row) for row in ROWS)


def test_other_images_are_no_tables():
    images = [noise_image(0), Image.new("RGB", (1, 1)), Image.new("RGB", (3000, 2), "white")]
    for chart, _ in invent_charts(4, seed=0):
        if chart.kind != "horizontal bar":  # Which is one.
            draw_chart(chart, file := io.BytesIO())
            images.append(Image.open(file))
    assert list(map(read_table, images)) == [""] * 6


@pytest.fixture
def wrong_row(serve, tmp_path):
    table_image([row[:2] for row in ROWS]).save(tmp_path / "prices.png")
    row = {"question": "How much do 2 pears cost?", "answer": "5.14", "image": "prices.png"}
    student = serve(lambda request: completion("A pear costs $4.10, so the answer is 8.20."))
    gpro_data.mine("m", write_jsonl(tmp_path / "rows.jsonl", [row]), servers=[student.url], rollouts=0)


def test_a_table_is_read_once_and_serves_where_ocr_is_missing(wrong_row, query, monkeypatch, cli):
    path, before = os.environ["PATH"], dict(os.environ)
    monkeypatch.setenv("PATH", "")
    assert "install Tesseract" in cli("attribute", "--teacher", "probe").err
    assert query("SELECT cause FROM causes") == [("unclear",)]
    monkeypatch.setenv("PATH", path)
    assert gpro_data.attribute("probe").causes == {"perception": 1} and dict(os.environ) == before
    monkeypatch.setenv("PATH", "")
    assert gpro_data.attribute("probe").causes == {"perception": 1}
    assert "It uses 4.1, the value of plum" in query("SELECT evidence FROM causes")[0][0]
