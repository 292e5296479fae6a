import json
import re
from collections import Counter

import polars as pl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import gpro_data
from gpro_data.core.records import Kind
from gpro_data.curation.curriculum.selection import MAX_REPEATS, select_rows
from gpro_data.data.curriculum_folder import read_examples, read_manifest
from gpro_data.data.images.pixels import decode_image, pixel_digest


def pool(perception, reasoning, solved, pass_rate=lambda n: 0.25, source=lambda n: "a"):
    counts = {"perception": perception, "reasoning": reasoning, "solved": solved}
    rows = [
        (f"{kind}-{n}", kind, None if kind == "solved" else pass_rate(n), source(n))
        for kind, count in counts.items()
        for n in range(count)
    ]
    schema = dict.fromkeys(("sample_id", "kind", "pass_rate", "source"), pl.String)
    return pl.DataFrame(rows, schema | {"pass_rate": pl.Float64}, orient="row")


def numbers(sample_ids, failures_only=False):
    return [int(each.partition("-")[2]) for each in sample_ids if not (failures_only and each.startswith("solved"))]


def kinds(selection):
    return Counter(sample_id.partition("-")[0] for sample_id in selection.sample_ids)


@given(st.tuples(*[st.integers(0, 60)] * 3), st.integers(1, 400), st.integers(0, 5), st.integers(1, 9))
def test_the_size_is_exact_and_repeats_are_capped(counts, size, seed, step):
    assume(size <= MAX_REPEATS * sum(counts))
    rows = pool(*counts, lambda n: [0, 0.5, None][n % step % 3], lambda n: "abc"[n * n % step % 3])
    selection = select_rows(rows, size, seed)
    assert len(selection.sample_ids) == size
    assert max(Counter(selection.sample_ids).values()) <= MAX_REPEATS
    assert selection == select_rows(rows.reverse(), size, seed)


def test_never_solved_rows_are_limited_unless_nothing_else_can_fill_their_places():
    limited = select_rows(pool(1000, 1000, 500, pass_rate=lambda n: 0 if n % 10 else 0.5), 500, seed=0)
    assert sum(n % 10 > 0 for n in numbers(limited.sample_ids, failures_only=True)) == 200
    assert limited.notes == []
    forced = select_rows(pool(1000, 1000, 500, pass_rate=lambda n: 0), 500, seed=0)
    assert kinds(forced)["perception"] == 200 and "never-solved ones fill 200" in forced.notes[0]


def test_sources_are_balanced_as_far_as_a_small_one_reaches():
    rows = pool(3000, 3000, 3000, source=lambda n: "tiny" if n < 10 else "small" if n < 500 else "large")
    drawn = Counter(min((n >= 10) + (n >= 500), 2) for n in numbers(select_rows(rows, 900, seed=0).sample_ids))
    assert 20 <= drawn[0] <= 30 and abs(drawn[1] - drawn[2]) <= 3


@pytest.mark.parametrize("order", ["easy-first", "hard-first"])
def test_an_order_sorts_the_same_rows_by_pass_rate(order):
    rows = pool(50, 50, 50, pass_rate=lambda n: n % 4 / 4)
    ordered = select_rows(rows, 100, 0, order).sample_ids
    rates = [1 if each.startswith("solved") else n % 4 / 4 for each, n in zip(ordered, numbers(ordered), strict=True)]
    assert rates == sorted(rates, reverse=order == "easy-first")
    assert Counter(ordered) == Counter(select_rows(rows, 100, 0).sample_ids)


def test_kinds_come_in_their_shares():
    selection = select_rows(pool(500, 100, 900), 200, seed=0)
    assert kinds(selection) == {"perception": 80, "reasoning": 80, "solved": 40}
    assert selection.notes == []


def test_a_short_kind_is_filled_from_the_rest_and_said():
    selection = select_rows(pool(5, 500, 500), 200, seed=0)
    assert kinds(selection)["perception"] == MAX_REPEATS * 5
    assert kinds(selection)["reasoning"] == pytest.approx(2 * kinds(selection)["solved"], abs=2)
    assert "Only 5 perception rows" in selection.notes[0]


def test_hard_rows_are_oversampled():
    selection = select_rows(pool(2000, 2000, 500, pass_rate=lambda n: 0.75 if n % 2 else 0.25), 1000, seed=0)
    easy = Counter(int(i.partition("-")[2]) % 2 for i in selection.sample_ids if not i.startswith("solved"))
    assert easy[0] > 1.4 * easy[1]


def test_too_small_a_pool_says_what_it_can_give():
    with pytest.raises(gpro_data.GproError, match="of 24 at most"):
        select_rows(pool(2, 2, 2), 25, seed=0)


def with_unlabelled(rows, count):
    more = pool(count, 0, 0).with_columns(
        sample_id="unlabelled-" + pl.int_range(count).cast(str), kind=pl.lit("unlabelled")
    )
    return pl.concat([rows, more])


@pytest.mark.parametrize(
    ("labelled", "expected"),
    [
        (0, {"unlabelled": 160, "solved": 40}),
        (20, {"perception": 20, "reasoning": 20, "unlabelled": 120, "solved": 40}),
        (100, {"perception": 80, "reasoning": 80, "solved": 40}),
    ],
)
def test_failures_with_no_cause_take_only_the_places_that_labelled_ones_leave(labelled, expected):
    assert kinds(select_rows(with_unlabelled(pool(labelled, labelled, 100), 1000), 200, seed=0)) == expected


def test_with_no_size_a_small_pool_is_taken_whole_and_a_large_one_up_to_the_limit(monkeypatch):
    rows = with_unlabelled(pool(5, 10, 100), 20)
    assert sorted(select_rows(rows, None, seed=0).sample_ids) == sorted(rows["sample_id"])
    monkeypatch.setattr("gpro_data.curation.curriculum.selection.MAX_DEFAULT_SIZE", 50)
    assert len(select_rows(rows, None, seed=0).sample_ids) == 50


def test_it_needs_no_labels_and_no_size_and_says_where_its_targets_came_from(mined, cli):
    outcome = cli("build-curriculum")
    assert outcome.code == 0 and re.search(
        r"unlabelled +\d+.*The data's solution +26.*Wrote 26 rows", outcome.out, re.DOTALL
    )


def test_the_shares_are_a_setting(mined, cli):
    gpro_data.attribute("probe")
    assert gpro_data.build_curriculum(10, shares=(1, 0, 1)).manifest.kinds == {
        "perception": 5,
        "reasoning": 0,
        "solved": 5,
    }
    assert [cli("build-curriculum", "--shares", bad).code for bad in ("40,60", "a,b,c", "0,0,0", "nan,1,1")] == [2] * 4


def test_the_folder_holds_its_rows_images_and_settings(curriculum):
    manifest = read_manifest(curriculum)
    examples = read_examples(curriculum, manifest.files["train"])
    assert Counter(example.kind for example in examples) == manifest.kinds
    assert (len(examples), manifest.ask.max_new_tokens) == (24, 48)
    for example in examples:
        (picture,) = example.question.pictures
        assert pixel_digest(decode_image(picture.read())) == picture.digest
        assert example.targets


def test_the_folder_loads_with_the_datasets_library(curriculum, tmp_path):
    import datasets

    splits = datasets.load_dataset(str(curriculum), cache_dir=str(tmp_path))
    assert {name: len(rows) for name, rows in splits.items()} == {
        "train": 24,
        "validation": read_manifest(curriculum).validation_rows,
    }
    assert splits["train"][0]["images"][0].size == (56, 56)
    train, validation = ({digest for row in rows["image_digests"] for digest in row} for rows in splits.values())
    assert validation and not train & validation


def test_the_card_says_where_rows_and_labels_came_from_and_holds_no_path(curriculum, student):
    card, manifest = (curriculum / "README.md").read_text(), read_manifest(curriculum)
    for said in ("model-labelled", "| digits | 24 | Not recorded", "| probe |", manifest.prompt_hash, student.name):
        assert said in card
    assert str(student) not in card


def test_the_same_seed_gives_the_same_bytes(mined):
    gpro_data.attribute("probe")

    def files(out, seed):
        folder = gpro_data.build_curriculum(20, seed=seed, formats=["trl", "verl"], out=out).folder
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert files("a", 1) == files("b", 1) != files("a", 2)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "README.md"])
def test_a_folder_with_other_files_is_never_replaced(mined, tmp_path, cli, name):
    gpro_data.attribute("probe")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text(json.dumps({"name": "precious"}))
    assert cli("build-curriculum", "--size", "20", "--out", "mine").code == 1
    assert [path.name for path in (tmp_path / "mine").iterdir()] == [name]


def test_a_curriculum_is_replaced_only_while_its_card_is_unedited(mined, tmp_path, cli):
    gpro_data.attribute("probe")
    assert [cli("build-curriculum", "--size", size, "--out", "mine", "--format", "verl").code for size in (8, 9)] == [
        0,
        0,
    ]
    (tmp_path / "mine" / "README.md").write_text("My own words.")
    assert "would be lost" in cli("build-curriculum", "--size", 10, "--out", "mine").err


def test_rows_held_out_after_mining_stay_out(mined, query):
    gpro_data.attribute("probe")
    gpro_data.ingest(holdout=0.4)
    result = gpro_data.build_curriculum(40)
    used = {example.question.sample_id for example in read_examples(result.folder, result.manifest.files["train"])}
    held_out = {sample_id for (sample_id,) in query("SELECT sample_id FROM samples WHERE held_out")}
    assert held_out and not held_out & used


def test_shares_with_no_size_take_what_their_kinds_can_fill():
    shares = {Kind.PERCEPTION: 1, Kind.REASONING: 0, Kind.SOLVED: 0}
    assert len(select_rows(pool(5, 100, 100), None, seed=0, shares=shares).sample_ids) == 20
    with pytest.raises(gpro_data.GproError, match="--shares"):
        select_rows(pool(0, 100, 100), None, seed=0, shares=shares)
