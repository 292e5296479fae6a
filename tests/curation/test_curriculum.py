import json
from collections import Counter

import polars as pl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import gpro_data
from gpro_data.core.records import Question
from gpro_data.curation.selection import MAX_REPEATS, select_rows
from gpro_data.curation.targets import choose_targets
from gpro_data.data.curriculum_folder import read_lessons, read_manifest
from gpro_data.data.images import decode_image, pixel_digest


def pool(perception, reasoning, solved, pass_rate=lambda number: 0.25):
    counts = {"perception": perception, "reasoning": reasoning, "solved": solved}
    rows = [(f"{kind}-{n}", kind, pass_rate(n)) for kind, count in counts.items() for n in range(count)]
    return pl.DataFrame(rows, {"sample_id": pl.String, "kind": pl.String, "pass_rate": pl.Float64}, orient="row")


def kinds(selection):
    return Counter(sample_id.partition("-")[0] for sample_id in selection.sample_ids)


@given(st.tuples(*[st.integers(0, 30)] * 3), st.integers(1, 200), st.integers(0, 5))
def test_the_size_is_exact_and_repeats_are_capped(counts, size, seed):
    assume(size <= MAX_REPEATS * sum(counts))
    chosen = select_rows(pool(*counts), size, seed).sample_ids
    assert len(chosen) == size
    assert max(Counter(chosen).values()) <= MAX_REPEATS


def test_kinds_come_in_their_shares():
    selection = select_rows(pool(500, 100, 900), 200, seed=0)
    assert kinds(selection) == {"perception": 80, "reasoning": 80, "solved": 40}
    assert selection.notes == []


def test_a_short_kind_is_filled_from_the_rest_and_said():
    selection = select_rows(pool(5, 500, 500), 200, seed=0)
    assert kinds(selection) == {"perception": 20, "reasoning": 120, "solved": 60}
    assert "Only 5 perception rows" in selection.notes[0]


def test_hard_rows_are_oversampled():
    selection = select_rows(pool(2000, 2000, 500, pass_rate=lambda n: 0.75 if n % 2 else 0.25), 1000, seed=0)
    easy = Counter(int(i.partition("-")[2]) % 2 for i in selection.sample_ids if not i.startswith("solved"))
    assert easy[0] > 1.4 * easy[1]


def test_too_small_a_pool_says_what_it_can_give():
    with pytest.raises(gpro_data.GproError, match="of 24 at most"):
        select_rows(pool(2, 2, 2), 25, seed=0)


WORKED = "Two and three make five, so the answer is 5."
OTHER_WORKED = "Counting all of them gives the answer 5."


@pytest.mark.parametrize(
    ("choices", "own", "teacher", "terse", "origins"),
    [
        ((), [WORKED], OTHER_WORKED, False, ["student", "teacher"]),
        (("4", "5"), [WORKED], OTHER_WORKED, False, ["teacher"]),
        ((), ["5"], WORKED, True, ["teacher", "student"]),
        ((), ["5"], None, False, []),
        ((), [], "Two and two make four, so the answer is 4.", True, ["answer"]),
    ],
    ids=["own working first", "no guess among options", "no lucky bare answer first", "none bare", "graded"],
)
def test_targets(choices, own, teacher, terse, origins):
    question = Question("How many?", ("5",), choices)
    targets = choose_targets(question, own, teacher, None, solved=False, student_is_terse=terse)
    assert [target.origin for target in targets] == origins


def test_the_folder_holds_its_rows_images_and_settings(curriculum):
    manifest = read_manifest(curriculum)
    lessons = read_lessons(curriculum, manifest.files["train"])
    assert Counter(lesson.kind for lesson in lessons) == manifest.kinds
    assert (len(lessons), manifest.ask.max_new_tokens) == (24, 48)
    for lesson in lessons:
        (picture,) = lesson.question.pictures
        assert pixel_digest(decode_image(picture.read())) == picture.digest
        assert lesson.targets


def test_the_folder_loads_with_the_datasets_library(curriculum, tmp_path):
    import datasets

    rows = datasets.load_dataset(str(curriculum), split="train", cache_dir=str(tmp_path))
    assert len(rows) == 24
    assert rows[0]["images"][0].size == (56, 56)


def test_the_same_seed_gives_the_same_bytes(mined):
    gpro_data.attribute("probe")

    def files(out, seed):
        folder = gpro_data.build_curriculum(20, seed=seed, out=out).folder
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert files("a", 1) == files("b", 1) != files("a", 2)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_with_other_files_is_never_replaced(mined, tmp_path, cli, name):
    gpro_data.attribute("probe")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text(json.dumps({"name": "precious"}))
    assert cli("build-curriculum", "--size", "20", "--out", "mine").code == 1
    assert [path.name for path in (tmp_path / "mine").iterdir()] == [name]


def test_rows_held_out_after_mining_stay_out(mined, query):
    gpro_data.attribute("probe")
    gpro_data.ingest(holdout=0.4)
    result = gpro_data.build_curriculum(40)
    used = {lesson.question.sample_id for lesson in read_lessons(result.folder, result.manifest.files["train"])}
    held_out = {sample_id for (sample_id,) in query("SELECT sample_id FROM samples WHERE held_out")}
    assert held_out and not held_out & used
