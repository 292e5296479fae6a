import base64
import json
import os
import shutil
import zipfile

import pytest
from PIL import Image

import gpro_data
from gpro_data.core.errors import RowError
from gpro_data.core.layout import Layout
from gpro_data.data.images.pixels import decode_image, pixel_digest
from gpro_data.store.database import Store
from gpro_data.store.sources import QuestionMaker
from support.datasets import digit_rows, encoded, noise_image, write_jsonl
from support.published import RECORDS, lay_out, mathv360k_record, virl39k_record


def ingest(*data, **options):
    return gpro_data.ingest(data, **{"decontaminate": "none"} | options)


def questions(workspace=None):
    store = Store(Layout.at(workspace))
    return list(map(QuestionMaker(store), store.rows("FROM samples")))


def assert_images_can_be_read(workspace=None):
    pictures = [picture for question in questions(workspace) for picture in question.pictures]
    assert pictures and all(pixel_digest(decode_image(picture.read())) == picture.digest for picture in pictures)


@pytest.fixture
def decoded(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "gpro_data.data.images.inspection.decode_image", lambda data: calls.append(1) or decode_image(data)
    )
    return calls


def test_every_row_is_kept_or_rejected_with_its_position_and_reason(tmp_path, query):
    rows = digit_rows(tmp_path, 24)
    (tmp_path / "cut.png").write_bytes(encoded(noise_image(0))[:-500])
    (tmp_path / "secret.png").write_text("not for sending")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    os.mkfifo(tmp_path / "pipe.png")
    faults = [
        ({"image": "absent.png"}, "missing image"),
        ({"image": "pipe.png"}, "missing image"),
        ({"image": "cut.png"}, "broken image"),
        ({"image": "secret.png"}, "not an image"),
        ({"image": "huge.png"}, "oversized image"),
        ({"image": "https://example.com/a.png"}, "image is a URL"),
        ({"answer": " "}, "empty answer"),
        ({"answer": "unanswerable"}, "uncheckable answer"),
        ({"question": "x" * 20_001}, "text too long"),
        ({"question": "Half \ud83d?"}, "broken text"),
        ({"choices": ["cat", "dog"], "answer": 1}, "answer is not an option"),
        (rows[-1], "duplicate"),
    ]
    (summary,) = ingest(write_jsonl(tmp_path / "rows.jsonl", rows + [rows[0] | change for change, _ in faults]))
    assert query("SELECT position, reason FROM rejects ORDER BY 1") == list(enumerate((r for _, r in faults), 25))
    assert (summary.read, summary.kept, sum(summary.rejected.values())) == (36, 24, 12)


def test_mostly_bad_rows_stop_the_ingest_and_lose_nothing(tmp_path):
    rows = digit_rows(tmp_path, 5)
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    ingest(data)
    write_jsonl(data, [row | {"image": "elsewhere/" + row["image"]} for row in rows])
    with pytest.raises(gpro_data.GproError, match=r"5 of 5 rows.*missing image.*position 1: elsewhere/images/0.png"):
        ingest(data)
    assert len(questions()) == 5


def test_duplicates_merge_by_pixels_across_sources_and_conflicts_are_reported(tmp_path, query):
    rows = digit_rows(tmp_path, 3)
    noise_image(0).save(tmp_path / "resaved.bmp")
    others = [rows[0] | {"image": "resaved.bmp"}, rows[1] | {"answer": "9"}]
    first, second = ingest(write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", others))
    assert (first.kept, second.kept, second.rejected) == (3, 1, {"duplicate": 1})
    assert query("SELECT source, answer FROM conflicts ORDER BY 1") == [("a", "2"), ("b", "9")]
    # Once the first source drops the row, its duplicate stands in.
    ingest(write_jsonl(tmp_path / "a.jsonl", rows[1:]))
    assert query("SELECT source FROM samples WHERE id = 'q0'") == [("b",)]


def test_an_edited_file_retires_rows_and_decodes_only_new_images(tmp_path, query, decoded):
    rows = digit_rows(tmp_path, 5)
    data = write_jsonl(tmp_path / "rows.jsonl", rows[:4])
    ingest(data)
    ingest(write_jsonl(data, [rows[0] | {"question": "Reworded?"}, *rows[2:]]))
    assert query("SELECT id, question = 'Reworded?' FROM samples ORDER BY 1") == [
        ("q0", True),
        *((f"q{number}", False) for number in (2, 3, 4)),
    ]
    assert len(decoded) == 5


def test_an_unchanged_source_is_not_read_again_until_a_missing_image_turns_up(tmp_path, monkeypatch):
    rows = digit_rows(tmp_path, 3)
    hidden = (tmp_path / rows[0]["image"]).rename(tmp_path / "hidden")
    ingest(write_jsonl(tmp_path / "rows.jsonl", rows))
    with monkeypatch.context() as patch:
        patch.delattr("gpro_data.curation.sources.ingest.stage_source")
        assert ingest()[0].kept == 2
    hidden.rename(tmp_path / rows[0]["image"])
    assert ingest()[0].kept == 3


def test_an_interrupted_ingest_keeps_the_images_that_it_decoded(tmp_path, monkeypatch, decoded):
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 4))
    with monkeypatch.context() as patch, pytest.raises(NameError):
        patch.delattr("gpro_data.curation.sources.ingest.load_staged")
        ingest(data)
    assert ingest(data)[0].kept == len(decoded) == 4


def test_moved_data_and_a_moved_workspace_can_be_pointed_at_again(tmp_path):
    write_jsonl(tmp_path / "old/data/rows.jsonl", digit_rows(tmp_path / "old/data", 3))
    before = ingest("old/data/rows.jsonl", workspace="old/run")
    shutil.move("old", "new")
    assert_images_can_be_read("new/run")
    shutil.move("new/data", "apart")
    with pytest.raises(gpro_data.GproError, match="--data rows=NEW_PLACE"):
        ingest(workspace="new/run")
    assert ingest("apart/rows.jsonl", workspace="new/run") == before
    assert_images_can_be_read("new/run")


def test_files_of_one_name_are_two_sources(tmp_path):
    for first, name in enumerate("ab"):
        write_jsonl(tmp_path / name / "train.jsonl", digit_rows(tmp_path / name, 1, first))
    assert [source.source for source in ingest("a/train.jsonl", "b/train.jsonl")] == ["train", "b/train"]


def test_an_image_swapped_after_ingest_is_never_used(tmp_path):
    ingest(write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 1)))
    noise_image("other").save(tmp_path / "images/0.png")
    with pytest.raises(RowError, match="changed image"):
        questions()[0].pictures[0].read()


def test_embedded_images_go_into_one_file_once(tmp_path):
    images = [base64.b64encode(encoded(noise_image(number))).decode() for number in range(3)]
    rows = [{"question": f"Row {number}?", "answer": "1", "image": images[number % 3]} for number in range(6)]
    ingest(write_jsonl(tmp_path / "rows.jsonl", rows[:5]))
    ingest(write_jsonl(tmp_path / "rows.jsonl", rows))
    (pack,) = (tmp_path / "gpro-run/images").iterdir()
    assert pack.stat().st_size == sum(len(base64.b64decode(image)) for image in images)
    assert_images_can_be_read()


def test_rows_that_share_an_image_or_are_twins_are_held_out_together(tmp_path, query):
    records = []
    for number in range(30):
        own, shared, other = (f"images/{number}-{part}.png" for part in "abc")
        records += [
            virl39k_record(3 * number, image=[own, shared], qid=f"K12-{number}"),
            virl39k_record(3 * number + 1, image=[shared], qid=f"Other-{number}"),
            virl39k_record(3 * number + 2, image=[other], qid=f"K12Converted-{number}"),
        ]
    (summary,) = ingest(f"virl39k={lay_out(tmp_path / 'v', 'virl39k', records)}", holdout=0.3)
    groups = "SELECT DISTINCT count(*), count(DISTINCT held_out) FROM samples GROUP BY group_id"
    assert query(groups) == [(3, 1)]
    assert 9 <= summary.held_out <= 48


def test_a_test_row_stays_one(tmp_path, query):
    rows = digit_rows(tmp_path, 20)
    held_out = "SELECT id FROM samples WHERE held_out ORDER BY 1"
    ingest(write_jsonl(tmp_path / "rows.jsonl", rows), holdout=0.5)
    before = query(held_out)
    ingest(write_jsonl(tmp_path / "rows.jsonl", [row | {"question": "Reworded?"} for row in rows]), holdout=0)
    assert query(held_out) == before != []


@pytest.mark.parametrize("name", RECORDS)
def test_a_published_source_reads_the_same_packed_or_unpacked(tmp_path, name):
    records = [RECORDS[name](number) for number in range(4)]
    for packed in (True, False):
        folder = lay_out(tmp_path / str(packed), name, records, packed=packed)
        files = set(folder.rglob("*"))
        assert ingest(f"{name}={folder}", workspace=f"run-{packed}")[0].kept == 4
        assert_images_can_be_read(f"run-{packed}")
        assert set(folder.rglob("*")) == files and not (tmp_path / f"run-{packed}" / "images").exists()
    assert set(questions("run-True")) == set(questions("run-False"))


@pytest.mark.parametrize("packed", [True, False])
def test_a_published_row_cannot_name_a_file_outside_its_folder(tmp_path, query, packed):
    noise_image("private").save(tmp_path / "private.png")
    outside = ["../../private.png", str(tmp_path / "private.png")]
    records = [mathv360k_record(n) for n in range(4)] + [mathv360k_record(9, image=name) for name in outside] + [{}]
    ingest(f"mathv360k={lay_out(tmp_path / 'm', 'mathv360k', records, packed=packed, images=dict.fromkeys(outside))}")
    reason = "missing image" if packed else "unsafe image path"
    assert query("SELECT reason FROM rejects ORDER BY position") == [(reason,), (reason,), ("unexpected layout",)]


def test_an_archive_member_that_inflates_past_the_limit_is_rejected(tmp_path, query):
    records = [virl39k_record(number) for number in range(3)]
    folder = lay_out(tmp_path / "v", "virl39k", records, images={records[0]["image"][0]: bytes(65 << 20)})
    ingest(f"virl39k={folder}")
    assert query("SELECT position, reason FROM rejects") == [(1, "oversized image")]


@pytest.mark.parametrize("file", ["train_samples_all_tuning.json", "data_images.zip"])
def test_an_unfinished_download_says_so(tmp_path, file):
    folder = lay_out(tmp_path / "m", "mathv360k", [mathv360k_record(number) for number in range(3)])
    (folder / file).write_bytes((folder / file).read_bytes()[:-200])
    with pytest.raises(gpro_data.GproError, match="download it again"):
        ingest(f"mathv360k={folder}")


def test_mathv360ks_zipped_rows(tmp_path):
    folder = lay_out(tmp_path / "m", "mathv360k", [mathv360k_record(1)])
    rows = folder / "train_samples_all_tuning.json"
    with zipfile.ZipFile(f"{rows}.zip", "w") as archive:
        archive.write(rows, rows.name)
    rows.unlink()
    assert ingest(f"mathv360k={folder}")[0].kept == 1


def test_a_saved_data_set_with_class_labels(tmp_path, query):
    import datasets

    features = {"query": datasets.Value("string"), "label": datasets.ClassLabel(names=["cat", "dog"])}
    rows = {"query": ["What is it?"], "label": [1], "image": [noise_image(0)]}
    datasets.Dataset.from_dict(rows, datasets.Features(features | {"image": datasets.Image()})).save_to_disk("pets")
    ingest("pets", columns={"question": "query", "answer": "label"})
    assert query("SELECT source, answer FROM samples") == [("pets", "dog")]
    assert_images_can_be_read()


def test_the_grade_command_adds_a_verdict_and_leaves_rows_as_typed(cli, tmp_path):
    lines = [
        '{"id": 1, "question": "Which version?", "choices": null, "answer": 3.10, "response": "It is 3.10."}',
        '{"question": "Which?", "choices": ["cat", "dog"], "answer": "B", "response": "\\\\boxed{cat}"}',
        '{"question": "cut',
        '{"question": "How many?", "answer": ["4", "3"], "response": "Three.", "verdict": null}',
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    outcome = cli("grade", "rows.jsonl")
    assert [json.loads(line)["verdict"] for line in outcome.out.splitlines()] == [True, False, True]
    assert outcome.out.startswith(lines[0][:-1])
    assert outcome.code == 1 and "line 3: broken JSON" in outcome.err
