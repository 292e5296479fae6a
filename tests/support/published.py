"""Invented rows in the three published layouts."""

import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from .datasets import encoded, noise_image


def virl39k_record(number, **changes):
    return {
        "question": f"<image>\nHow long is side {number}?",
        "answer": "\\boxed{4}",
        "image": [f"images/K12-{number}-0.png"],
        "qid": f"K12-{number}",
        "source": "K12",
        "category": "(GradeSchool) Geometric",
    } | changes


def mathv360k_record(number, question=None, answer="4", image=None):
    hint = "Hint: Please answer the question and provide the final answer at the end."
    turns = [f"<image>\n{hint}\nQuestion: {question or f'How tall is bar {number}?'}", f"The answer is {answer}"]
    return {
        "id": f"identity_{number}",
        "image": image or f"DVQA/images/{number}.png",
        "conversations": [{"from": who, "value": text} for who, text in zip(("human", "gpt"), turns, strict=True)],
    }


def mulberry_record(number, question=None, answer="4", working="### Step 1:\nCount them.\n\n", image=None):
    turns = [
        f"<image>{question or f'Question: How many cubes are in pile {number}?'}",
        f"### Image Description:\nCubes.\n\n{working}### The final answer is:\n{answer}",
    ]
    return {
        "images": image or f"cauldron/clevr/{number}.png",
        "messages": [{"role": who, "content": text} for who, text in zip(("user", "assistant"), turns, strict=True)],
    }


def lay_out(folder, name, records, *, packed=True, images=None):
    """`images` gives some images' bytes (None leaves one out); the rest are noise, seeded by their names."""
    folder.mkdir(parents=True, exist_ok=True)
    if name == "virl39k":
        pq.write_table(pa.Table.from_pylist(records), folder / "39Krelease.parquet")
        archive, prefix, names = "images.zip", "", [path for record in records for path in record["image"]]
    elif name == "mathv360k":
        (folder / "train_samples_all_tuning.json").write_text(json.dumps(records))
        archive, prefix, names = "data_images.zip", "data_images/", [r["image"] for r in records if "image" in r]
    else:
        (folder / "mulberry_sft.json").write_text(json.dumps(records))
        archive, prefix, names = "mulberry_images.tar", "mulberry_images/", [record["images"] for record in records]
    files = {path: encoded(noise_image(path)) for path in names} | (images or {})
    files = {prefix + path: content for path, content in files.items() if content is not None}

    if not packed:
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
    elif archive.endswith(".zip"):
        with zipfile.ZipFile(folder / archive, "w") as file:
            for number, (path, content) in enumerate(files.items()):
                file.writestr(path, content, zipfile.ZIP_STORED if number % 2 else zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(folder / archive, "w") as file:
            for path, content in files.items():
                member = tarfile.TarInfo(path)
                member.size = len(content)
                file.addfile(member, io.BytesIO(content))
    return folder


RECORDS = {"virl39k": virl39k_record, "mathv360k": mathv360k_record, "mulberry": mulberry_record}
