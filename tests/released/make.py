"""Make 5c502b5.tar.xz: a project whose workspace, curriculum and checkpoints were written by that release.

Unpack the release into a folder OLD/gpro_data, and run this with its code and its test support:

    PYTHONPATH=OLD:OLD/gpro_data/tests python tests/released/make.py

The archive stands for what users have on their disks. Never make it again with newer code.
"""

import json
import os
import shutil
import tarfile
import tempfile
import threading
import urllib.request
import zlib
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

import gpro_data
from support.chat_server import ChatServer, Response, completion
from support.datasets import encoded, noise_image, write_jsonl
from support.openai_server import KEY, MODEL, FakeOpenAI

ARCHIVE = Path(__file__).with_name("5c502b5.tar.xz")
SERVED = "served-student"
DATA = ["digits.jsonl", "fruit.parquet"]
ASKING = {"prompt": "plain", "max_new_tokens": 48}
QUESTIONS = [(f"How many dots are in picture {name}?", f"images/{n}.png") for n, name in enumerate("abcdefghij")]
# The columns that the release documents for each view.
VIEWS = {
    "samples": "sample_id, source, question, answer, choices, id, category, held_out",
    "attempts": "sample_id, model, rollout, response, correct, finish_reason, extracted, cut_off, tokens",
    "failures": "sample_id, model, response, pass_rate",
    "attributions": "sample_id, teacher, cause, subtype, evidence, wrong_passage, facts, solution, teacher_model",
    "rejects": "source, position, reason",
    "results": "sample_id, model, result, pass_rate",
    "causes": "sample_id, model, teacher, cause",
    "scores": "benchmark, model, role, item, question, answer, response, score, tokens, pieces, routes",
    "spending": "model, round(dollars, 6), of_which_unsettled",
}


def served_student(request):
    """The same request always gets the same reply."""
    if request.method == "GET":
        return Response({"object": "list", "data": [{"id": SERVED, "object": "model"}]})
    if request.text.startswith("The image shows"):
        return completion("Apple is 7.", model=SERVED)
    first = zlib.crc32(request.text.encode())
    texts = [f"\\boxed{{{(first + place) % 4 + 1}}}" for place in range(request.body.get("n", 1))]
    return completion(*texts, model=SERVED)


def view_rows(view, workspace=None):
    from gpro_data.reporting.queries import sql_rows

    rows = sql_rows(f"SELECT {VIEWS[view]} FROM {view}", workspace=workspace)[1]
    return sorted(json.dumps(row) for row in rows)


def answers_of(model, **options):
    assistant = gpro_data.load(model, **options)
    replies = [assistant.ask(question, image) for question, image in QUESTIONS]
    return [[reply.text, list(reply.routes or ())] for reply in replies]


def write_data():
    """Image files with facts, and embedded images with descriptions."""
    Path("images").mkdir()
    digits = []
    for number in range(32):
        noise_image(number, (16, 16)).save(f"images/{number}.png")
        answer = str(number % 4 + 1)
        digits.append(
            {
                "id": f"q{number}",
                "question": f"How many dots are in picture {'abcdefghij'[number % 10] * (number // 10 + 1)}?",
                "answer": answer,
                "image": f"images/{number}.png",
                "solution": f"I count them, and the answer is {answer}.",
                "facts": [{"question": "How many rows are there?", "answer": str(number // 4 % 4 + 1)}],
            }
        )
    write_jsonl(Path(DATA[0]), [*digits, {"question": "Which image?", "answer": "1", "image": "images/lost.png"}])
    fruit = [
        {
            "question": f"What is the value of Apple in {month}?",
            "answer": "7",
            "description": "Apple is 7. Pear is 3.",
            "image": {"bytes": encoded(noise_image(month, (16, 16))), "path": None},
        }
        for month in ("May", "June", "July", "August")
    ]
    pq.write_table(pa.Table.from_pylist(fruit), DATA[1])


def save_student():
    """The tests' guessing student, made smaller still."""
    from support import tiny_models

    model, processor = tiny_models.tiny_qwen(spread=0.02)
    settings = model.config.to_dict()
    settings["text_config"] |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    settings["text_config"] |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": None}
    settings["vision_config"] |= {"hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 32}
    smaller = type(model)(type(model.config).from_dict(settings)).eval()
    with patch.object(tiny_models, "tiny_qwen", lambda spread: (smaller, processor)):
        tiny_models.save_guessing_student(Path("student"))
    smaller.bfloat16().save_pretrained("student")


def overrule_a_label():
    """As the review page does it. Returns the row and its new cause."""
    from gpro_data.reporting.review import review_server

    with review_server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = json.load(urllib.request.urlopen(server.url.replace("/?", "/items?cause=perception&")))
        held_out = set(gpro_data.sql("SELECT sample_id FROM samples WHERE held_out")["sample_id"])
        sample_id = next(item["sample_id"] for item in page["items"] if item["sample_id"] not in held_out)
        label = {"sample_id": sample_id, "cause": "reasoning"}
        urllib.request.urlopen(server.url.replace("/?", "/label?"), json.dumps(label).encode())
        server.shutdown()
    return label


def make_project():
    write_data()
    save_student()
    student, teacher = ChatServer(served_student), ChatServer(FakeOpenAI())
    os.environ.update(OPENAI_BASE_URL=teacher.url, OPENAI_API_KEY=KEY, GPRO_DTYPE="float32")
    gpro_data.ingest(DATA, holdout=0.2)
    for model, servers in ((SERVED, [student.url]), ("student", [])):
        gpro_data.mine(model, servers=servers, **ASKING)
        gpro_data.attribute("probe")
        gpro_data.attribute(MODEL, yes=True)
    curriculum = gpro_data.build_curriculum(20, targets="answers").folder
    config = gpro_data.TrainConfig().changed(
        warm_start={"epochs": 60, "batch_size": 20, "learning_rate": 5e-3, "decoder_learning_rate": 5e-3},
        ppo={"steps": 1, "batch_size": 4, "rollouts": 4, "validations": 0},
    )
    checkpoints = {tune: gpro_data.train(config=config, tune=tune).checkpoint for tune in ("gpr", "lora")}
    shutil.rmtree("gpro-run/training")  # Optimiser state, which would triple the archive.
    gpro_data.evaluate()
    person = overrule_a_label()
    # Read from a copy, so that whatever is still in the spool stays there.
    copy = shutil.copytree("gpro-run", "../copy")
    expected = {
        "views": {view: view_rows(view, copy) for view in VIEWS},
        "person": person,
        "curriculum": os.path.relpath(curriculum),
        "checkpoints": {tune: os.path.relpath(folder) for tune, folder in checkpoints.items()},
        "answers": {name: answers_of(model) for name, model in (checkpoints | {"base": "student"}).items()},
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1), encoding="utf-8")


def without_owner(member):
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (project := Path(scratch, "project")).mkdir()
        with chdir(project), patch("huggingface_hub.constants.HF_ASSETS_CACHE", f"{scratch}/cache"):
            make_project()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(project.iterdir()):
                archive.add(path, path.name, filter=without_owner)
