"""What release 5c502b5 stored opens whole. released/make.py says what is in the archive."""

import json
import tarfile
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from released.make import ARCHIVE, ASKING, DATA, SERVED, VIEWS, answers_of, served_student, view_rows

import gpro_data
from support.openai_server import MODEL
from support.training import train

# A served model may be asked a few questions, to tell it from another of the same name.
IDENTIFYING_REQUESTS = 12


@pytest.fixture(autouse=True)
def released(tmp_path, float32):
    """Unpacks the project into the working folder, and gives what the release itself read from it."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def no_local_model(monkeypatch):
    monkeypatch.delattr("gpro_data.inference.local.LocalBackend.work")


def test_every_documented_view_keeps_its_rows(released, cli):
    assert all(released["views"].values())
    assert {view: view_rows(view) for view in VIEWS} == released["views"]
    status = cli("status", "--json").json
    assert [(source["read"], source["kept"]) for source in status["sources"]] == [(33, 32), (4, 4)]
    assert sum(run["failed"] for run in status["runs"]) == len(released["views"]["failures"])
    assert Path(status["curriculum"]) == Path(released["curriculum"]).resolve()
    assert Path(status["checkpoint"]) == Path(released["checkpoints"]["lora"]).resolve()
    assert cli("report").code == 0


@pytest.mark.parametrize("model", ["student", SERVED])
@pytest.mark.parametrize("data", [[], DATA], ids=["the stored sources", "the files named again"])
def test_mining_and_labelling_again_redo_nothing(released, model, data, serve, openai_at, query, no_local_model):
    teacher, student = openai_at(), serve(served_student)
    labels = f"SELECT sample_id, teacher, cause, evidence FROM attributions WHERE teacher IN ('{MODEL}', 'person')"
    before, held_out = Counter(query(labels)), set(query("SELECT sample_id FROM samples WHERE held_out"))

    mined = gpro_data.mine(model, data, servers=[student.url] * (model == SERVED), **ASKING)
    labelled = gpro_data.attribute(MODEL, yes=True, verify=False)

    assert sum(labelled.causes.values()) == mined.run.failed > IDENTIFYING_REQUESTS
    assert not [request for request in teacher.server.requests if request.method == "POST"]
    assert len(student.requests) <= IDENTIFYING_REQUESTS
    assert Counter(query(labels)) == before
    assert set(query("SELECT sample_id FROM samples WHERE held_out")) == held_out != set()
    assert query("SELECT count(*) FROM attempts") == [(len(released["views"]["attempts"]),)]
    assert view_rows("spending") == released["views"]["spending"]


def test_probing_again_asks_nothing(query, no_local_model):
    probed = "SELECT sample_id, cause FROM attributions WHERE teacher = 'probe' AND len(facts) > 0"
    before = Counter(query(probed))
    result = gpro_data.attribute("probe")
    assert sum(result.causes.values()) == result.run.failed
    assert Counter(query(probed)) == before


@pytest.mark.parametrize(
    "command", [["attribute", "--teacher", "probe", "--limit", 1], ["build-curriculum", "--size", 8]], ids=str
)
def test_description_probes_that_were_graded_wrongly_are_redone_without_the_student(query, cli, command):
    fruit = f"JOIN samples USING (sample_id) WHERE description IS NOT NULL AND model = '{SERVED}'"
    probed = f"SELECT cause FROM attributions {fruit} AND teacher = 'probe'"
    assert query(probed) == [("reasoning",)] * 4
    assert cli(*command, "--model", SERVED).code == 0  # Its server is gone.
    assert query(probed) == [("perception",)] * 4
    assert query(f"SELECT DISTINCT teacher FROM causes {fruit}") == [(MODEL,)]


def test_paid_labels_and_a_persons_reach_a_new_curriculum(released, query):
    folder = gpro_data.build_curriculum(60, seed=1).folder
    kinds = {row["sample_id"]: row["kind"] for file in folder.glob("data/*") for row in pq.read_table(file).to_pylist()}
    held_out = {sample_id for (sample_id,) in query("SELECT sample_id FROM samples WHERE held_out")}
    causes = [json.loads(row) for row in released["views"]["causes"]]
    expected = {
        sample_id: cause for sample_id, model, _, cause in causes if model != SERVED and sample_id not in held_out
    }
    assert {sample_id: kind for sample_id, kind in kinds.items() if kind != "solved"} == expected
    assert kinds[released["person"]["sample_id"]] == released["person"]["cause"]
    assert not held_out & kinds.keys()


def test_the_curriculum_trains(released):
    result = train(released["curriculum"], model="student", ppo={"steps": 1})
    assert result.warm_start[-1]["loss"] < result.warm_start[0]["loss"]
    assert gpro_data.load(result.checkpoint).settings.max_new_tokens == ASKING["max_new_tokens"]


@pytest.mark.parametrize("tune", ["gpr", "lora"])
def test_a_checkpoint_gives_the_answers_that_it_gave(released, tune):
    texts = {name: [text for text, _ in answers] for name, answers in released["answers"].items()}
    assert texts[tune] != texts["base"]
    assert answers_of(released["checkpoints"][tune], base="student") == released["answers"][tune]


def test_evaluating_again_asks_nothing(released, no_local_model):
    gpro_data.load("latest", base="student")  # The base's folder has moved.
    gpro_data.evaluate()
    answers = {tuple(json.loads(row)[2:8]) for row in released["views"]["scores"]}
    assert {tuple(json.loads(row)[2:8]) for row in view_rows("scores")} == answers
