import shutil

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import gpro_data
from gpro_data.core.hashing import content_key
from gpro_data.core.layout import Layout
from gpro_data.curation.curriculum.splits import decide_sides, validation_ids
from gpro_data.data.curriculum_folder import read_examples
from gpro_data.data.images.inspection import perceptual_hash
from gpro_data.data.images.pixels import decode_image
from gpro_data.data.leaks import MAX_DISTANCE
from gpro_data.store.database import Store
from support.chat_server import completion
from support.datasets import digit_rows, write_jsonl


@pytest.fixture
def study(serve, tmp_path):
    """Mine and label these rows, with a model that always says 1."""
    server = serve(lambda request: completion(*["\\boxed{1}"] * request.body.get("n", 1)))

    def run(rows, model="m"):
        gpro_data.mine(model, write_jsonl(tmp_path / "rows.jsonl", rows), servers=[server.url], rollouts=0)
        gpro_data.attribute("probe")

    return run


def built(size, **options):
    """The questions of each side."""
    result = gpro_data.build_curriculum(size, **options)
    return [
        {example.question.text for example in read_examples(result.folder, result.manifest.files.get(split, []))}
        for split in ("train", "validation")
    ]


def resaved(folder, row, scale=1.0):
    image, name = Image.open(folder / row["image"]), row["image"].replace(".png", ".jpg")
    image.resize((int(scale * image.width), int(scale * image.height))).save(folder / name, quality=80)
    return row | {"image": name, "id": f"copy of {row['id']}"}


def table_rows(folder, count):
    """Tables of one template, which differ in a few digits."""
    for number in range(count):
        image = Image.new("RGB", (240, 180), "white")
        draw = ImageDraw.Draw(image)
        for line, name in enumerate(("Apple", "Pear", "Lemon", "Mango")):
            draw.rectangle((10, 10 + 40 * line, 230, 50 + 40 * line), "#8ecae6" if line == 0 else None, "black")
            draw.text((20, 20 + 40 * line), f"{name} {number * 37 % 100 if line == 2 else 12}", "black", font_size=16)
        image.save(folder / f"{number}.png")
    return [{"id": f"t{n}", "question": "How many lemons?", "answer": "4", "image": f"{n}.png"} for n in range(count)]


def test_a_side_holds_across_seeds_sizes_added_rows_and_models(study, tmp_path):
    rows = digit_rows(tmp_path, 50)
    study(rows[:25])
    splits = [built(40), built(12, seed=1)]
    assert splits[0][1] == splits[1][1] and len(splits[0][1]) == 5
    study(rows, "another")
    splits.append(built(120, seed=2))
    train, validation = (set().union(*side) for side in zip(*splits, strict=True))
    assert len(validation) >= 10 and not train & validation


def test_a_side_outlives_its_image_being_saved_again(study, tmp_path):
    rows = digit_rows(tmp_path, 25)
    study(rows)
    _, validation = built(60)
    copies = [resaved(tmp_path, row) for row in rows]
    for row in rows:
        (tmp_path / row["image"]).unlink()
    study(copies)
    assert built(60, seed=1)[1] == validation


def test_a_row_that_joins_both_sides_moves_no_image_across(study, tmp_path):
    rows = digit_rows(tmp_path, 20)
    study(rows)
    train, validation = built(64)
    joined = [next(row for row in rows if row["question"] in side) for side in (train, validation)]
    study([*rows, rows[0] | {"question": "Both?", "image": [row["image"] for row in joined]}])
    assert built(64) == [train, validation - {joined[1]["question"]}]


def test_curricula_from_before_sides_were_stored_are_counted(study, tmp_path):
    rows = digit_rows(tmp_path, 40)
    study(rows[:10])
    train, validation = built(32)
    earlier = shutil.copytree("gpro-run/curricula", "kept")
    shutil.rmtree("gpro-run")
    study(rows)
    assert built(32)[1] & train  # Left to itself, this pool would validate on them.
    shutil.rmtree("gpro-run/curricula")
    shutil.move(earlier, "gpro-run/curricula")
    with Store(Layout.at(None)).open() as database:
        database.execute("DELETE FROM sides")
    now_train, now_validation = built(120)
    assert not train & now_validation and not validation & now_train


@given(st.lists(st.integers(1, 6), min_size=1, max_size=1500), st.integers(0, 9))
def test_validation_takes_whole_groups_up_to_a_fifth_or_500_rows(sizes, repeats):
    turns = [content_key(group) for group, size in enumerate(sizes * (1 + 20 * repeats)) for _ in range(size)]
    pool = pl.DataFrame({"turn": turns, "sample_id": map(str, range(len(turns)))})
    pool = decide_sides(pool.with_columns(side=pl.lit(None, pl.String)))
    most = min(len(turns) // 5, 500) if len(turns) >= 10 else 0
    assert most - 6 < len(validation_ids(pool)) == (pool["side"] == "validation").sum() <= most
    assert pool.n_unique(["turn", "side"]) == pool.n_unique("turn")


def test_a_resaved_copy_joins_its_group_and_look_alikes_do_not(tmp_path, query):
    rows = table_rows(tmp_path, 12)
    first, *others = (int(perceptual_hash(decode_image((tmp_path / row["image"]).read_bytes())), 16) for row in rows)
    assert sum((first ^ other).bit_count() <= MAX_DISTANCE for other in others) >= 3
    copies = [resaved(tmp_path, row) | {"question": "And pears?"} for row in rows]
    gpro_data.ingest(write_jsonl(tmp_path / "rows.jsonl", rows + copies))
    groups = query("SELECT list(id ORDER BY id) FROM samples GROUP BY group_id")
    assert sorted(ids for (ids,) in groups) == sorted([f"copy of {row['id']}", row["id"]] for row in rows)


def test_a_copy_added_later_is_held_out_exactly_if_its_original_is(tmp_path, query):
    rows = digit_rows(tmp_path, 30)
    held_out = "SELECT id FROM samples WHERE held_out"
    gpro_data.ingest(write_jsonl(tmp_path / "rows.jsonl", rows), holdout=0.3)
    before = {name for (name,) in query(held_out)}
    gpro_data.ingest(write_jsonl(tmp_path / "more.jsonl", [resaved(tmp_path, row) for row in rows]), holdout=0.3)
    assert before and {name for (name,) in query(held_out)} == before | {f"copy of {name}" for name in before}
