"""What a curriculum's folder gives away, and what it leaves behind."""

import json
import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import gpro_data
from gpro_data.core.files import atomic_write
from gpro_data.core.layout import Layout
from gpro_data.data.curriculum_folder import read_manifest
from gpro_data.training.config import TrainConfig
from gpro_data.training.plan import make_plan
from support.datasets import digit_rows, noise_image, write_jsonl


@pytest.fixture
def photos(mined, tmp_path):
    """The mined rows, read from files here whose author is tagged."""
    rows, exif = digit_rows(tmp_path, 32), Image.Exif()
    exif[ExifTags.Base.Artist] = "SECRET"
    for number, row in enumerate(rows):
        noise_image(number).save(tmp_path / row["image"], exif=exif)
    gpro_data.ingest(f"digits={write_jsonl(tmp_path / 'digits.jsonl', rows)}")
    gpro_data.attribute("probe")
    return rows


def test_a_curriculum_holds_no_tag_and_no_path_and_still_finds_its_model(photos, student, tmp_path):
    folder = gpro_data.build_curriculum(20, formats=["trl", "verl", "easyr1"]).folder
    for file in folder.rglob("*.*"):
        content = str(pq.read_table(file).to_pylist()) if file.suffix == ".parquet" else file.read_text("utf-8")
        assert "SECRET" not in content and str(tmp_path.parent) not in content
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert make_plan(Layout.at("other"), None, moved, TrainConfig()).model.location == str(student)
    shutil.rmtree(tmp_path / "cache")  # As on another host of the same disk.
    assert read_manifest(folder).model == read_manifest(moved, Layout.at(None)).model == str(student)


def test_a_format_1_manifest_still_names_its_model_by_path(curriculum, student, tmp_path):
    folder = shutil.copytree(curriculum, tmp_path / "old")
    manifest = json.loads((folder / "manifest.json").read_text()) | {"format_version": 1, "model": str(student)}
    del manifest["model_key"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert make_plan(Layout.at(None), None, folder, TrainConfig()).model.location == str(student)


def test_building_goes_on_without_images_that_have_changed(photos, tmp_path, query):
    for number in range(8):
        noise_image(f"other {number}").save(tmp_path / photos[number]["image"])
    assert gpro_data.build_curriculum(40).manifest.rows == 40
    assert query("SELECT count(*) FROM results") == [(24,)]


KILLED_WRITER = """
import os, pathlib, socket, sys
if sys.argv[1] == "another host":
    socket.gethostname = lambda: "elsewhere"
from gpro_data.core.files import atomic_write
with atomic_write(pathlib.Path("out/first")) as draft:
    draft.mkdir()
    (draft / "rows").write_text("half")
    os._exit(9)
"""


@pytest.mark.parametrize("host", ["this host", "another host"])
def test_a_killed_writers_draft_is_removed_and_a_living_ones_is_not(tmp_path, host):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, host]).returncode == 9
    assert list(tmp_path.glob("out/.first.*.partial/rows"))
    if host == "another host":
        os.utime(next(tmp_path.glob("out/*.lock")), (0, 0))
    with atomic_write(tmp_path / "out/second") as slow:
        slow.write_text("slow")
        with atomic_write(tmp_path / "out/third") as quick:
            quick.write_text("quick")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["second", "third"]
