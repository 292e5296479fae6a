"""Each benchmark in its authors' layout and in the hub's, answered by a scripted server."""

import json
import shutil

import datasets
import pytest

import gpro_data
from gpro_data.evaluation.benchmark_files import problem_column
from gpro_data.evaluation.benchmarks import benchmark_eval_set
from support.chat_server import completion, failure
from support.datasets import noise_image, write_jsonl


def save(folder, files, images):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, content) if name.endswith("l") else (folder / name).write_text(json.dumps(content))
    for number, name in enumerate(images):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise_image(number).save(folder / name)
    return folder


def save_as_on_the_hub(folder, splits, column):
    (folder / "data").mkdir(parents=True)
    for split, rows in splits.items():
        with_images = [row | {column: noise_image(number)} for number, row in enumerate(rows)]
        datasets.Dataset.from_list(with_images).to_parquet(folder / "data" / f"{split}-00000-of-00001.parquet")
    return folder


def mathvision(folder, hub):
    shared = {"solution": None, "level": 1, "subject": "counting"}
    rows = [
        {"id": "1", "question": "How many?\n<image1>\nSay 4.\n<image2>", "options": [], "answer": "4"},
        {"id": "2", "question": "Which? Say 8.\n<image1>", "options": ["$7$", "$8$", "9", "10", "11"], "answer": "B"},
        {"id": "3", "question": "Which kite? Say A.\n<image1>", "options": list("ABCDE"), "answer": "C"},
    ]
    rows = [row | shared | {"image": f"images/{row['id']}.jpg"} for row in rows]
    if hub:
        return save_as_on_the_hub(folder, {"test": rows, "testmini": rows[:1]}, "decoded_image")
    return save(folder, {"data/test.jsonl": rows, "data/testmini.jsonl": rows[:1]}, [row["image"] for row in rows])


def mathverse(folder, hub):
    versions = [
        ("Text Dominant", "Find L.", "Say C.", "(C)"),
        ("Vision Only", "", "Say 14.", "14"),
        ("Text Lite", "L?", "Say 3.", "14"),
    ]
    rows = [
        {
            "sample_index": str(n),
            "problem_index": "1",
            "problem_version": version,
            "question": question,
            "answer": answer,
            "question_type": "free-form",
            "query_wo": "Answer.",
            "query_cot": f"Reason first. {query}",
            "image": f"images_version_6/image_{n}.png",
        }
        for n, (version, question, query, answer) in enumerate(versions)
    ]
    if hub:
        return save_as_on_the_hub(folder, {"testmini": rows}, "image")
    return save(folder, {"data/testmini.json": rows}, [f"data/images/{row['image']}" for row in rows])


def mathvista(folder, hub):
    shared = {"choices": None, "unit": None, "precision": None, "metadata": {"task": "figure question answering"}}
    rows = [
        {"question": "How far? Say 1.24.", "answer": "1.2", "answer_type": "float", "precision": 1.0 if hub else 1},
        {"question": "Which cat? Say B.", "answer": "tabby", "answer_type": "text", "choices": ["grey", "tabby"]},
        {"question": "The gap? Say 15.9.", "answer": "16", "answer_type": "integer", "unit": "years"},
    ]
    rows = [shared | row | {"pid": str(n), "image": f"images/{n}.jpg"} for n, row in enumerate(rows)]
    if hub:
        rows = [row | {"query": f"Hint: answer.\nQuestion: {row['question']}"} for row in rows]
        return save_as_on_the_hub(
            folder, {"test": [row | {"answer": ""} for row in rows], "testmini": rows}, "decoded_image"
        )
    return save(
        folder, {"data/testmini.json": {row["pid"]: row for row in rows}}, [f"data/{row['image']}" for row in rows]
    )


def dynamath(folder, hub):
    def trial(number):
        return {
            "1": {"question": f"Period {number}? Say 2.094.", "answer": "2.0944", "answer_type": "float"},
            "2": {
                "question": f"Month {number}? Say September.",
                "answer": ["Sep", "Oct"][number - 1],
                "answer_type": "text",
            },
            "3": {
                "question": f"Is it {number}? Say A. Choices: (A) Yes (B) No",
                "answer": "AB"[number - 1],
                "answer_type": "multiple choice",
            },
        }

    if hub:
        splits = {
            f"sample_variant{n}": [
                {
                    "id": f"{n}{seed}",
                    "question_id": int(seed),
                    "question": row["question"],
                    "ground_truth": row["answer"],
                }
                for seed, row in trial(n).items()
            ]
            for n in (1, 2)
        }
        save_as_on_the_hub(folder, splits, "decoded_image")
        return folder
    files = {
        f"trial{n}/dataset.json": {s: row | {"image": f"image/image{s}.png"} for s, row in trial(n).items()}
        for n in (1, 2)
    }
    return save(folder, files, [f"trial{n}/image/image{seed}.png" for n in (1, 2) for seed in "123"])


def mmvet(folder, hub):
    rows = [
        {"question": "What is x? Say -1.", "answer": "-1<AND>-5", "capability": ["ocr", "math"]},
        {"question": "What is d? Say 5/4.", "answer": "1.25<OR>5/4", "capability": ["ocr"]},
    ]
    if hub:
        rows = [row | {"question_id": f"v1_{n}", "capability": "ocr,math"} for n, row in enumerate(rows)]
        return save_as_on_the_hub(folder, {"test": rows}, "image")
    rows = {f"v1_{n}": row | {"imagename": "v1_0.png", "imagesource": "web"} for n, row in enumerate(rows)}
    return save(folder, {"mm-vet.json": rows}, ["images/v1_0.png"])


def obeys(request):
    assert len(request.images) == 1 and "<image" not in request.text
    return completion(f"\\boxed{{{request.text.partition('Say ')[2].split()[0].rstrip('.')}}}")


def half_for_parts(request):
    return completion("0.5" if "-1<AND>-5" in request.body["messages"][0]["content"] else "1.0")


@pytest.mark.parametrize("hub", [False, True], ids=["authors", "hub"])
@pytest.mark.parametrize(
    ("layout", "accuracy", "worst_case"),
    [
        (mathvision, 2 / 3, None),
        (mathverse, 2 / 3, None),
        (mathvista, 2 / 3, None),
        (dynamath, 4 / 6, 1 / 3),
        (mmvet, 0.75, None),
    ],
)
def test_each_benchmark_is_read_and_scored(layout, hub, accuracy, worst_case, serve, tmp_path):
    folder = layout(tmp_path / "copy", hub)
    (result,) = gpro_data.evaluate(
        "served",
        benchmarks=f"{layout.__name__}={folder}",
        servers=[serve(obeys).url],
        judge="judge",
        judge_servers=serve(half_for_parts).url,
    )
    assert (result.model.accuracy, result.model.worst_case) == (pytest.approx(accuracy), worst_case)
    assert "where the usual score is over" in result.notes[0] and "the authors" in " ".join(result.notes)
    assert gpro_data.sql("FROM samples").empty and gpro_data.sql("FROM attempts").empty


def test_right_answers_that_the_authors_rule_cannot_read_count_in_the_graders_figure(serve, tmp_path):
    server = serve(lambda request: completion("Answer: C"))
    (result,) = gpro_data.evaluate("m", benchmarks=f"mathvision={mathvision(tmp_path, False)}", servers=[server.url])
    assert (result.model.accuracy, result.model.grader_accuracy) == (0, pytest.approx(1 / 3))


def test_a_split_a_folders_name_and_a_limit_choose_the_items(tmp_path):
    folder = mathvision(tmp_path / "MathVision", hub=False)
    assert [len(benchmark_eval_set(text, None).items) for text in (str(folder), f"mathvision:testmini={folder}")] == [
        3,
        1,
    ]
    variants = f"dynamath={dynamath(tmp_path / 'variants', hub=False)}"
    two, four = ({item.id for item in benchmark_eval_set(variants, limit).items} for limit in (2, 4))
    assert two < four and len({name.partition("/")[0] for name in two}) == 1


@pytest.mark.parametrize("other", [lambda variant, seed: variant, lambda variant, seed: 10 * variant + seed])
@pytest.mark.parametrize("names", [("id", "question_id"), ("question_id", "id")])
def test_dynamaths_problem_is_found_in_either_id_column(names, other):
    rows = [
        {"part": variant, names[0]: seed, names[1]: other(variant, seed)} for variant in (1, 2) for seed in (1, 2, 3)
    ]
    assert problem_column(rows) == names[0]


def test_a_missing_image_or_another_layout_is_an_error_not_a_smaller_score(tmp_path, cli):
    folder = mathvision(tmp_path / "copy", hub=False)
    assert (
        "not in MathVista's layout"
        in cli("evaluate", "--model", "smolvlm-256m", "--benchmark", f"mathvista={folder}").err
    )
    (folder / "images" / "2.jpg").unlink()
    outcome = cli("evaluate", "--model", "smolvlm-256m", "--benchmark", f"mathvision={folder}")
    assert outcome.code == 1 and "item 2: images/2.jpg" in outcome.err


def test_judging_runs_later_from_the_workspace_alone_resumes_and_is_paid_for_once(
    serve, tmp_path, cli, monkeypatch, impatient
):
    student = serve(obeys)
    asked = cli(
        "evaluate", "--model", "m", "--server", student.url, "--benchmark", f"mmvet={mmvet(tmp_path / 'copy', False)}"
    )
    assert asked.code == 0 and "not judged" in asked.out
    student.close()
    shutil.rmtree(tmp_path / "copy")
    shutil.move(tmp_path / "gpro-run", tmp_path / "elsewhere")

    replies = iter([completion("Hard to say."), failure(401)])
    judge = serve(
        lambda request: ("1.25" in request.content.decode() and next(replies, None)) or half_for_parts(request)
    )
    monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    judging = ("evaluate", "--judge", "gpt-4o", "--workspace", "elsewhere", "--json")
    assert "Add --yes" in cli(*judging).err and judge.requests == []
    assert "refused the key" in cli(*judging, "--yes").err
    (result,) = cli(*judging, "--yes").json
    assert (result["model"]["accuracy"], result["judge"]) == (0.75, "gpt-4o")
    assert cli(*judging).json == [result] and len(judge.requests) == 4
    assert gpro_data.status(workspace="elsewhere").spending > 0


def test_a_judges_lost_reply_counts_at_its_worst_case(serve, tmp_path, query, monkeypatch, impatient):
    gpro_data.evaluate("m", benchmarks=f"mmvet={mmvet(tmp_path / 'copy', False)}", servers=[serve(obeys).url])
    replies = iter([None])
    monkeypatch.setenv("OPENAI_BASE_URL", serve(lambda request: next(replies, completion("1.0"))).url)
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    gpro_data.evaluate(judge="gpt-4o", yes=True)
    ((dollars, unsettled),) = query("SELECT dollars, of_which_unsettled FROM spending")
    assert dollars > unsettled > 0


def test_another_judge_under_the_name_gives_its_own_marks_and_each_keeps_its_work(serve, tmp_path):
    gpro_data.evaluate("m", benchmarks=f"mmvet={mmvet(tmp_path / 'copy', False)}", servers=[serve(obeys).url])
    judges = [serve(lambda request, mark=mark: completion(mark)) for mark in ("1.0", "0.0", "1.0")]
    results = [gpro_data.evaluate(judge="judge", judge_servers=judge.url)[0] for judge in judges]
    assert [(each.judge, each.model.accuracy) for each in results] == [("judge", 1), ("judge #2", 0), ("judge", 1)]
