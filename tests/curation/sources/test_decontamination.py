import pytest
from PIL import Image

import gpro_data
from gpro_data.data.charts import draw_chart, invent_charts
from gpro_data.data.leaks import same_question, wording_of
from support.datasets import digit_rows, encoded, write_jsonl
from support.published import lay_out, mathv360k_record

QUESTION = "What is the value of the tallest bar?"


@pytest.fixture
def charts(tmp_path):
    """Four bar charts from one template."""
    bars = [chart for chart, _ in invent_charts(16, seed=3) if chart.kind == "bar"]
    for number, chart in enumerate(bars):
        draw_chart(chart, tmp_path / f"chart{number}.png")
    return [Image.open(tmp_path / f"chart{number}.png").convert("RGB") for number in range(4)]


@pytest.fixture
def benchmark(tmp_path, charts):
    charts[0].resize((400, 400)).save(tmp_path / "item.jpg", quality=70)
    return write_jsonl(
        tmp_path / "bench.jsonl", [{"id": "930", "question": f"{QUESTION}\n<image1>", "image": "item.jpg"}]
    )


@pytest.fixture
def source(tmp_path, charts):
    asked = [(f"{QUESTION}\nChoices:\n(A) 4\n(B) 9", 0), (QUESTION, 1), (QUESTION, 2), ("How many bars are there?", 0)]
    records = [mathv360k_record(n, text, "4", f"DVQA/{chart}.png") for n, (text, chart) in enumerate(asked)]
    images = {f"DVQA/{number}.png": encoded(chart) for number, chart in enumerate(charts)}
    return f"mathv360k={lay_out(tmp_path / 'm', 'mathv360k', records, images=images)}"


def test_only_the_same_question_about_the_same_picture_is_a_leak(source, benchmark, query):
    (summary,) = gpro_data.ingest(source, decontaminate=f"mathvista={benchmark}")
    assert query("SELECT position, reason, detail FROM rejects") == [(1, "benchmark leak", "mathvista item 930")]
    assert (summary.read, summary.kept) == (4, 3)


def test_a_leak_stays_out_when_its_benchmark_is_gone(source, benchmark, caplog):
    gpro_data.ingest(source, decontaminate=f"mathvista={benchmark}")
    benchmark.unlink()
    assert gpro_data.ingest()[0].kept == 3


def test_own_data_is_checked_only_on_request_and_the_request_is_remembered(tmp_path, benchmark):
    rows = [{"question": QUESTION, "answer": "4", "image": f"chart{number}.png"} for number in range(3)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert gpro_data.ingest(data)[0].kept == 3
    assert gpro_data.ingest(data, decontaminate=benchmark)[0].kept == 2
    write_jsonl(benchmark, rows[:2])
    assert gpro_data.ingest()[0].kept == 1
    assert gpro_data.ingest(decontaminate="none")[0].kept == 3


def test_a_benchmark_with_an_unreadable_item_does_not_pass_for_checked(source, benchmark, tmp_path):
    (tmp_path / "item.jpg").unlink()
    with pytest.raises(gpro_data.GproError, match="item 1 of"):
        gpro_data.ingest(source, decontaminate=benchmark)


def test_the_published_sources_say_what_could_not_be_checked(source, cli):
    outcome = cli("ingest", "--data", source)
    assert outcome.code == 0
    assert "could not be checked for items of mathvision, mathverse, mathvista, dynamath, mmvet" in outcome.err


def test_a_leak_found_after_mining_stays_out_of_the_curriculum_whose_manifest_names_the_gaps(mined, tmp_path, cli):
    from gpro_data.data.curriculum_folder import read_examples, read_manifest

    gpro_data.attribute("probe")
    leaked = digit_rows(tmp_path, 16)
    gpro_data.ingest(decontaminate=[write_jsonl(tmp_path / "bench.jsonl", leaked), "mmvet"])
    outcome = cli("build-curriculum", "--size", 52, "--out", "rows")
    manifest = read_manifest(tmp_path / "rows")
    assert "not checked for items of mmvet" in outcome.err
    assert manifest.decontamination["digits"].model_dump() == {"checked": ["bench.jsonl"], "not_checked": ["mmvet"]}
    files = manifest.files["train"] + manifest.files["validation"]
    used = {example.question.text for example in read_examples(tmp_path / "rows", files)}
    assert len(used) == 16 and not used & {row["question"] for row in leaked}


@pytest.mark.parametrize(
    ("row", "item", "same"),
    [
        ("若∠A＝32°，则∠B是（）", "若 ∠A=32°,则∠B是 ( )", True),
        ("Find x.", "Find $x$.\nChoices:\nA:5\nB:6", True),
        ("Look at the table. How many pens were sold on Monday?", "How many pens were sold on Monday?", True),
        (
            "If AB = 12 in the triangle shown, how long is BC?",
            "If AB = 13 in the triangle shown, how long is BC?",
            False,
        ),
        ("Find x.", "Find y.", False),
        ("Find x.", "", True),
    ],
)
def test_wording(row, item, same):
    assert same_question(wording_of(row), wording_of(item)) == same
