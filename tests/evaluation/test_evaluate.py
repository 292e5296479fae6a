import shutil

import pytest
from PIL import Image

import gpro_data
from gpro_data.data.curriculum_folder import read_examples
from support.chat_server import completion, failure
from support.datasets import digit_rows, encoded, write_jsonl
from support.training import colour_questions, train, write_rows


@pytest.fixture(scope="module")
def colours(student, tmp_path_factory):
    """A checkpoint that tells colours apart, which only its perception path can do."""
    folder = tmp_path_factory.mktemp("colours")
    rows = write_rows(folder / "rows", student, colour_questions(32, seed=0), colour_questions(4, seed=2))
    return train(rows, folder, warm_start={"epochs": 25, "learning_rate": 5e-3}, ppo={"steps": 0}).checkpoint


def own_file(folder, questions):
    for number, question in enumerate(questions):
        (folder / f"{number}.png").write_bytes(question.pictures[0].read())
    rows = [{"question": q.text, "answer": q.answers[0], "image": f"{n}.png"} for n, q in enumerate(questions)]
    return write_jsonl(folder / "test.jsonl", rows)


def test_a_checkpoint_is_compared_with_its_base_and_with_random_routes(colours, tmp_path, cli, query, monkeypatch):
    # Flat colours all have one perceptual hash, so these are worded differently from the training rows.
    rows = [type(q)("Which number is this colour?", q.answers, (), q.pictures) for q in colour_questions(60, seed=1)]
    arguments = ("evaluate", "--model", colours, "--data", own_file(tmp_path, rows), "--random-routes")
    (result,) = cli(*arguments, "--json").json
    assert not result["seen"] and result["base"]["accuracy"] < 0.4 and result["base"]["route_shares"] is None
    assert result["against_base"]["points"] == pytest.approx(
        100 * (result["model"]["accuracy"] - result["base"]["accuracy"])
    )
    assert result["against_base"]["low"] > 0 and result["against_random_routes"]["low"] > 0
    assert result["model"]["seconds_per_answer"] > 0 and result["max_new_tokens"] == 4
    by_layer = (
        "SELECT avg((token[{}] = '0')::INT) FROM (SELECT role, unnest(routes) AS token FROM scores) GROUP BY role"
    )
    for layer in (1, 2):
        (first,), (second,) = query(by_layer.format(layer))
        assert first == pytest.approx(second, abs=0.15)

    monkeypatch.delattr("gpro_data.models.policy.load_backbone")
    again = cli(*arguments)
    assert again.code == 0 and "Against random routes: +" in again.out and "Against student0: +" in again.out


def test_rows_that_were_trained_on_are_scored_apart_even_when_saved_anew(curriculum, tmp_path):
    result = train(curriculum, ppo={"steps": 0})
    examples = read_examples(
        curriculum, [path.relative_to(curriculum).as_posix() for path in curriculum.glob("data/*")]
    )
    questions = list({example.question: None for example in examples})
    data = own_file(tmp_path, questions)
    with Image.open(tmp_path / "0.png") as image:
        (tmp_path / "0.png").write_bytes(encoded(image.convert("RGB"), "JPEG", quality=95))
    with data.open("a") as file:
        file.write(write_jsonl(tmp_path / "new.jsonl", digit_rows(tmp_path, 5, first=100)).read_text())
    unseen, seen = gpro_data.evaluate(result.checkpoint, data=data)
    assert (unseen.seen, unseen.model.questions, seen.seen, seen.model.questions) == (False, 5, True, len(questions))
    assert "seen in training" in seen.title


def test_models_asked_in_different_ways_are_not_compared(colours, curriculum, tmp_path, cli):
    other, data = train(curriculum, ppo={"steps": 0}).checkpoint, own_file(tmp_path, colour_questions(4, seed=1))
    outcome = cli("evaluate", "--model", colours, "--against", other, "--data", data)
    assert outcome.code == 2 and "would mislead" in outcome.err
    plain, brief = (gpro_data.evaluate(other, data=data, prompt=name)[0] for name in ("plain", "brief"))
    assert plain.prompt_hash != brief.prompt_hash
    assert len(gpro_data.sql("SELECT DISTINCT run_id FROM scores WHERE role = 'base'")) == 2


def test_a_rerun_asks_only_what_is_missing_and_an_error_is_never_a_wrong_answer(serve, tmp_path, impatient):
    data, refusing = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 8)), {"picture c"}
    server = serve(lambda r: failure(400, "too long") if any(text in r.text for text in refusing) else completion("1"))
    (first,) = gpro_data.evaluate("m", data=data, servers=[server.url])
    assert (first.model.questions, first.model.not_asked, first.model.accuracy) == (7, 1, 2 / 7)
    refusing.clear()
    (second,) = gpro_data.evaluate("m", data=data, servers=[server.url])
    assert (second.model.questions, second.model.accuracy, len(server.requests)) == (8, 0.25, 9)


def test_two_prompts_are_compared_on_the_same_questions_alone(serve, tmp_path):
    server = serve(lambda request: completion("1" if "single word" in request.text else "99"))
    files = [write_jsonl(tmp_path / f"{first}.jsonl", digit_rows(tmp_path, 8, first=first)) for first in (0, 100)]
    plain, brief, other = (
        gpro_data.evaluate("m", data=data, prompt=prompt, servers=[server.url])[0]
        for data, prompt in ((files[0], "plain"), (files[0], "brief"), (files[1], "brief"))
    )
    change = gpro_data.compare(plain, brief)
    assert (change.points, change.fixed, change.broken) == (25, 2, 0)
    with pytest.raises(gpro_data.GproError, match="same questions"):
        gpro_data.compare(plain, other)


def test_a_file_is_asked_exactly_as_mine_asks_it(serve, tmp_path):
    rows = [row | {"asked": f"Look. {row['question']}\n<image>"} for row in digit_rows(tmp_path, 2)]
    data, server = write_jsonl(tmp_path / "rows.jsonl", rows), serve(lambda request: completion("1"))
    gpro_data.mine("m", data, columns={"question": "asked"}, rollouts=0, servers=[server.url])
    gpro_data.evaluate("m", data=data, servers=[server.url])
    mined, evaluated = (sorted(str(r.body["messages"]) for r in server.requests[at : at + 2]) for at in (0, 2))
    assert len(mined) == 2 and mined == evaluated


def test_rows_with_a_benchmarks_image_never_enter_a_curriculum(mined, student, tmp_path, query):
    gpro_data.attribute("probe")
    rows = [
        {"id": n, "question": "Count.", "options": [], "answer": "1", "image": row["image"]}
        for n, row in enumerate(digit_rows(tmp_path, 16))
    ]
    gpro_data.evaluate(student, benchmarks=f"mathvision={write_jsonl(tmp_path / 'test.jsonl', rows)}", max_new_tokens=2)
    built = gpro_data.build_curriculum(40)
    used = {
        each.question.sample_id
        for names in built.manifest.files.values()
        for each in read_examples(built.folder, names)
    }
    leaked = {sample_id for (sample_id,) in query("SELECT sample_id FROM samples WHERE position <= 16")}
    assert len(leaked) == 16 and used and not used & leaked


def test_with_nothing_named_it_takes_the_latest_checkpoint_and_the_held_out_rows(mined, cli):
    assert "No rows are held out" in cli("evaluate").err
    gpro_data.attribute("probe")
    train(gpro_data.build_curriculum(24).folder, ppo={"steps": 0})
    (result,) = cli("evaluate", "--json").json
    assert (result["benchmark"], result["seen"]) == ("Validation rows", True)
    assert gpro_data.status().next_command == "gpro-data report"
    gpro_data.ingest(holdout=0.5)
    assert {result["benchmark"] for result in cli("evaluate", "--json").json} == {"Held-out rows"}


def test_ask_colours_tokens_by_route_on_a_terminal_alone(colours, tmp_path, cli, monkeypatch):
    question = colour_questions(1, seed=5)[0]
    (tmp_path / "red.png").write_bytes(question.pictures[0].read())
    arguments = (
        "ask",
        question.text,
        "--image",
        "red.png",
        "--model",
        shutil.copytree(colours.parent, "cache") + f"/{colours.name}",
    )
    piped = cli(*arguments)
    assert piped.out == "1\n" and "perception" in piped.err
    assert "1" in cli(*arguments, "--json").json["routes"][0]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert cli(*arguments).out.startswith("\x1b[1;34m1")
