"""Sources that are renamed, copied, removed or damaged."""

import base64
import os
import shutil

import pytest
from PIL import Image

import gpro_data
from gpro_data.core.errors import RowError
from gpro_data.core.layout import Layout
from gpro_data.data.images.pixels import decode_image, pixel_digest
from gpro_data.store.database import Store
from gpro_data.store.sources import QuestionMaker
from support.datasets import digit_rows, encoded, noise_image, write_jsonl


def digests_read():
    store = Store(Layout.at(None))
    questions = map(QuestionMaker(store), store.rows("FROM samples"))
    return {pixel_digest(decode_image(picture.read())) for question in questions for picture in question.pictures}


def digests_of(*seeds):
    return {pixel_digest(noise_image(seed)) for seed in seeds}


def kept(summaries):
    return {summary.source: summary.kept for summary in summaries}


def test_another_file_of_a_vanished_ones_name_is_another_source(tmp_path, query):
    rows = digit_rows(tmp_path / "charts", 3)
    gpro_data.ingest(write_jsonl(tmp_path / "charts/train.jsonl", rows))
    shutil.move("charts", "renamed")
    others = [row | {"question": rows[0]["question"]} for row in digit_rows(tmp_path / "tables", 2, first=10)]
    assert kept(gpro_data.ingest(write_jsonl(tmp_path / "tables/train.jsonl", others))) == {"tables/train": 2}
    assert kept(gpro_data.ingest("renamed/train.jsonl")) == {"train": 3}


def test_a_copied_project_reads_its_own_file(tmp_path, query):
    rows = digit_rows(tmp_path / "first", 3)
    gpro_data.ingest(write_jsonl(tmp_path / "first/rows.jsonl", rows), workspace="first/run")
    shutil.copytree("first", "copy")
    write_jsonl(tmp_path / "copy/rows.jsonl", [row | {"answer": "9"} for row in rows])
    gpro_data.ingest(workspace="copy/run")
    assert query("SELECT DISTINCT answer FROM samples", "copy/run") == [("9",)]


def test_a_workspace_moved_beside_other_data_of_that_name_asks_which_to_read(tmp_path):
    for first, name in ((0, "a"), (5, "b")):
        write_jsonl(tmp_path / name / "rows.jsonl", digit_rows(tmp_path / name, 3 + first, first))
    gpro_data.ingest("a/rows.jsonl", workspace="a/run")
    shutil.move("a/run", "b/run")
    with pytest.raises(gpro_data.GproError, match="--data rows=FILE"):
        gpro_data.ingest(workspace="b/run")
    gpro_data.ingest("rows=a/rows.jsonl", workspace="b/run")
    assert kept(gpro_data.ingest(workspace="b/run")) == {"rows": 3}


def test_a_removed_source_gets_its_work_back_when_it_returns(mined, cli, query, tmp_path):
    work = "SELECT sample_id, cause, response FROM attributions JOIN failures USING (sample_id) ORDER BY 1"
    gpro_data.attribute("probe")
    before = query(work)
    assert cli("remove-source", "digit").code == 2
    assert cli("remove-source", "digits").code == 0
    assert query("FROM samples") == query(work) == []
    gpro_data.ingest(write_jsonl(tmp_path / "again.jsonl", digit_rows(tmp_path, 32)))
    assert query(work) == before != []


@pytest.mark.parametrize("stamp_changes", [True, False], ids=["as on most disks", "with no time of change"])
def test_an_image_replaced_keeping_its_size_and_time_is_read_again(tmp_path, monkeypatch, stamp_changes):
    if not stamp_changes:
        for module in ("data.readers.source", "curation.sources.ingest"):
            monkeypatch.setattr(f"gpro_data.{module}.file_stamp", lambda path: f"{path.stat().st_size}:0")
    noise_image(0).save(image := tmp_path / "a.bmp")
    gpro_data.ingest(write_jsonl(tmp_path / "rows.jsonl", [{"question": "Which?", "answer": "1", "image": "a.bmp"}]))
    before = image.stat()
    noise_image(1).save(image)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    if not stamp_changes:
        with pytest.raises(RowError, match="run `gpro-data ingest`"):
            digests_read()
    gpro_data.ingest()
    assert digests_read() == digests_of(1)


def test_deleted_embedded_images_are_restored_for_every_source(tmp_path):
    for name, seeds in (("a", [0]), ("b", [1, 2])):
        images = [base64.b64encode(encoded(noise_image(seed))).decode() for seed in seeds]
        rows = [{"question": "Which?", "answer": "1", "image": image} for image in images]
        gpro_data.ingest(write_jsonl(tmp_path / f"{name}.jsonl", rows))
    shutil.rmtree("gpro-run/images")
    gpro_data.ingest("b")
    assert digests_read() == digests_of(0, 1, 2)


def test_an_image_too_large_for_the_memory_is_rejected_until_there_is_more(tmp_path, monkeypatch, query):
    def resize(image, *arguments, **options):
        if image.width > 56:
            raise MemoryError
        return real(image, *arguments, **options)

    rows, real = digit_rows(tmp_path, 3), Image.Image.resize
    noise_image(0, (99, 99)).save(tmp_path / rows[0]["image"])
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "resize", resize)
        (summary,) = gpro_data.ingest(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert summary.rejected == {"out of memory": 1}
    assert gpro_data.ingest()[0].kept == 3
