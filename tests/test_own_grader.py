"""One choice of grader serves every stage, and a function runs only from a path that the user gave."""

import json
import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import gpro_data
from gpro_data.core.errors import UsageError
from gpro_data.core.layout import Layout
from gpro_data.data.curriculum_folder import read_examples
from gpro_data.data.graders import grade_response
from gpro_data.training.config import TrainConfig
from gpro_data.training.plan import make_plan
from support.chat_server import completion
from support.datasets import noise_image, write_jsonl
from support.training import train

OWN = "rules.py:near"


def write_rule(body="return abs(int(extracted) - int(answer)) <= 10"):
    Path("rules.py").write_text(f"def near(response, answer, extracted):\n    {body}\n")


def write_rows(name, golds):
    """The server answers 104 to everything."""
    rows = []
    for gold in golds:
        noise_image(gold).save(f"{gold}.png")
        rows.append({"question": "How high?", "answer": str(gold), "image": f"{gold}.png", "description": "A bar."})
    return write_jsonl(Path(name).absolute(), rows)


@pytest.fixture
def server(serve):
    write_rule()
    return serve(lambda request: completion("104"))


@pytest.fixture
def mine(server):
    return lambda data, grader=None: gpro_data.mine("m", data, servers=[server.url], rollouts=0, grader=grader)


@pytest.fixture
def solved(query):
    right = "SELECT answer::INT FROM attempts JOIN samples USING (sample_id) WHERE correct ORDER BY 1"
    return lambda: [gold for (gold,) in query(right)]


def test_each_source_has_its_grader_and_a_change_regrades(mine, solved, query, caplog):
    mine(write_rows("plain.jsonl", [103]))
    mine(data := write_rows("charts.jsonl", [100, 112, 200]), "relaxed")
    ids = query("SELECT sample_id, input_id FROM samples ORDER BY 1")
    assert solved() == [100]
    gpro_data.ingest(data, grader=OWN)
    assert solved() == [100, 112]

    write_rule("return answer == '200' or {'100': False}[answer]")
    gpro_data.ingest()
    assert solved() == [200] and query("SELECT count(*) FROM failures") == [(2,)]
    assert query("SELECT count(*) FROM skipped") == [(1,)] and "KeyError: '112'" in caplog.text

    gpro_data.ingest(data, grader="builtin")
    assert solved() == [] and query("SELECT sample_id, input_id FROM samples ORDER BY 1") == ids


def test_a_probe_that_asks_again_follows_the_grader(serve, query):
    server = serve(lambda request: completion("104" if "A bar." in request.text else "7"))
    gpro_data.mine("m", data := write_rows("charts.jsonl", [100]), servers=[server.url], rollouts=0, grader="relaxed")
    gpro_data.attribute("probe")
    assert query("SELECT cause FROM attributions") == [("perception",)]
    gpro_data.ingest(data, grader="exact")
    gpro_data.build_curriculum(targets="answers")
    assert query("SELECT cause FROM attributions") == [("unclear",)]  # Now no description has ever helped it.


def test_evaluation_keeps_each_graders_score(server):
    data = write_rows("test.jsonl", [100, 104, 112, 200])
    results = [gpro_data.evaluate("m", data=data, servers=[server.url], grader=g)[0] for g in (None, "relaxed", OWN)]
    assert [each.model.accuracy for each in results] == [0.25, 0.5, 0.75]
    assert len({each.evaluation_id for each in results}) == 3 and results[1].notes == ["Graded by relaxed."]


def test_exports_reward_each_row_by_its_own_grader(mine):
    for name, golds, grader in (("a", [100, 101], "relaxed"), ("b", [110, 111], OWN), ("c", [120, 121], None)):
        mine(write_rows(f"{name}.jsonl", golds), grader)
    with pytest.raises(UsageError, match="same --grader"):
        gpro_data.build_curriculum(formats=["easyr1"])
    folder = gpro_data.build_curriculum(formats=["trl", "verl"], targets="answers").folder
    Path("rules.py").unlink()
    trl, verl = (
        runpy.run_path(str(folder / "exports" / name / "reward.py"))["compute_score"] for name in ("trl", "verl")
    )
    columns = pq.read_table(folder / "exports/trl/train.parquet").to_pydict()
    rows = pq.read_table(folder / "exports/verl/train.parquet").to_pylist()
    golds = [int(gold) for gold in columns["answer"]]
    assert {gold // 10 for gold in golds} == {10, 11, 12}
    for error, passing in ((4, {10, 11}), (9, {11})):
        responses, expected = [str(gold + error) for gold in golds], [gold // 10 in passing for gold in golds]
        assert trl([[{"content": each}] for each in responses], **columns) == expected
        given = zip(responses, columns["answer"], rows, strict=True)
        assert [verl("", response, gold, row["extra_info"]) for response, gold, row in given] == expected


def test_training_finds_a_function_only_through_the_user(mine, student, tmp_path):
    def plan(workspace=None, *graders):
        return make_plan(Layout.at(workspace), student, built.folder, TrainConfig(), graders)

    write_rule("return response == '104' and answer == '100'")
    mine(write_rows("charts.jsonl", [100, 200]), OWN)
    built = gpro_data.build_curriculum(targets="answers", formats=["easyr1"], out="shared")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in built.folder.rglob("*.*"))
    assert not any(example.targets for example in read_examples(built.folder, built.manifest.files["train"]))
    easyr1 = runpy.run_path(str(built.folder / "exports/easyr1/reward.py"))["main"]
    assert easyr1([{"response": "104", "ground_truth": "100"}])[0]["overall"] == 1

    with pytest.raises(UsageError, match=f"graded by {OWN}. Give that file"):
        plan("elsewhere")  # Though a file of that name lies in the current folder.
    with pytest.raises(UsageError, match="No row of this curriculum is graded by anls"):
        plan(None, "anls")
    with pytest.raises(UsageError, match="Give that file"):
        grade_response(read_examples(built.folder, built.manifest.files["train"])[0].question, "104")
    first = plan()
    assert plan("elsewhere", OWN).checkpoint.name == first.checkpoint.name
    write_rule("return True")
    assert plan().checkpoint != first.checkpoint and plan().warm_start_folder == first.warm_start_folder


def test_the_reward_and_validation_use_the_function(mined, _mined_once):
    write_rule("return True")
    gpro_data.ingest(_mined_once / "digits.jsonl", grader=OWN)
    result = train(gpro_data.build_curriculum(targets="answers").folder, ppo={"steps": 1}, warm_start={"epochs": 0})
    assert {step["accuracy"] for step in (*result.ppo, *result.validation)} == {1}


@pytest.mark.parametrize(
    ("source", "option", "message"),
    [
        ("", "fuzzy", "--grader is builtin, exact"),
        ("", "gone.py:near", "cannot be read"),
        ("near = 1", OWN, "no function called near"),
        ("def near(", OWN, "SyntaxError"),
        ("import sys; sys.exit(0)", OWN, "SystemExit"),
        ("def near(response): ...", OWN, "must take `response` and `answer`"),
        ("def near(response, answer): ...", OWN, "no verdict"),
        ("def near(response, answer): return 0.4", OWN, "no verdict"),
    ],
)
def test_a_faulty_grader_gives_no_verdict(cli, source, option, message):
    Path("rules.py").write_text(source)
    outcome = cli("grade", write_jsonl(Path("r.jsonl"), [{"answer": "1", "response": "1"}]), "--grader", option)
    assert outcome.code and not outcome.out and message in " ".join(outcome.err.split())


def test_grade_gives_a_function_what_it_names(cli):
    Path("rules.py").write_text("def near(text, gold, choices, question): return [text, gold, question] == choices")
    row = {"question": "q", "choices": ["x", "y", "q"], "answer": "y"}
    file = write_jsonl(Path("r.jsonl"), [row | {"response": "x"}, row | {"response": "y"}])
    assert [json.loads(line)["verdict"] for line in cli("grade", file, "--grader", OWN).out.splitlines()] == [
        True,
        False,
    ]
