"""Time and memory of `ingest` on generated corpora in the three published layouts.

    python benchmarks/ingest.py SCRATCH_FOLDER [--rows 79000 790000] [--rows-per-image 8]

Each corpus has the sources' proportions and text lengths, with holdout and a leak check against a generated
benchmark of 13,000 items. Images are tiny, so that hashing them does not hide the rest.
"""

import argparse
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SHARES = {"virl39k": 0.05, "mathv360k": 0.43, "mulberry": 0.52}
BENCHMARK_ITEMS = 13_000
WORDS = "the angle line circle bar value point area table between figure given length each total shown".split()  # noqa: SIM905
OPTIONS = ("12", "15", "18", "21")


def picture(seed: str) -> bytes:
    buffer = io.BytesIO()
    Image.frombytes("L", (16, 16), random.Random(seed).randbytes(256)).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def question(rng: random.Random, number: int, label: str) -> tuple[str, str]:
    text = f"In figure {number}, {prose(rng, 30)}?"
    if number % 2:
        return text, str(number % 97)
    return "\n".join([text, "Choices:", *(label.format(*pair) for pair in zip("ABCD", OPTIONS, strict=True))]), "B"


def write_array(path: Path, records) -> None:
    with path.open("w") as file:
        for number, record in enumerate(records):
            file.write(("," if number else "[") + json.dumps(record))
        file.write("]")


def write_corpus(folder: Path, rows: int, rows_per_image: int) -> None:
    rng = random.Random(0)
    counts = {name: round(share * rows) for name, share in SHARES.items()}
    for name in counts:
        (folder / name).mkdir(parents=True)

    records = []
    for number in range(counts["virl39k"]):
        text, gold = question(rng, number, "{}. {}")
        records.append(
            {
                "question": f"<image>\n{text}",
                "answer": f"\\boxed{{{gold}}}",
                "image": [f"images/{number // rows_per_image}.png"],
                "qid": f"K12-{number}",
                "source": "K12",
                "category": "Spatial Reasoning",
            }
        )
    pq.write_table(pa.Table.from_pylist(records), folder / "virl39k/39Krelease.parquet")

    def mathv360k(number: int) -> dict:
        text, gold = question(rng, number, "({}) {}")
        asked = f"<image>\nHint: Please answer the question and provide the final answer at the end.\nQuestion: {text}"
        turns = [{"from": "human", "value": asked}, {"from": "gpt", "value": f"The answer is {gold}"}]
        return {"id": f"identity_{number}", "image": f"DVQA/{number // rows_per_image}.png", "conversations": turns}

    def mulberry(number: int) -> dict:
        text, gold = question(rng, number, "{}: {}")
        steps = "".join(f"### Step {step}:\n{prose(rng, 55)}\n\n" for step in range(1, 5))
        turns = [
            {"role": "user", "content": f"<image>Question: {text}"},
            {"role": "assistant", "content": f"{steps}### The final answer is:\n{gold}"},
        ]
        return {"images": f"geo3k/{number // rows_per_image}.png", "messages": turns}

    write_array(folder / "mathv360k/train_samples_all_tuning.json", map(mathv360k, range(counts["mathv360k"])))
    write_array(folder / "mulberry/mulberry_sft.json", map(mulberry, range(counts["mulberry"])))

    for name, archive, prefix in (
        ("virl39k", "images.zip", "images"),
        ("mathv360k", "data_images.zip", "data_images/DVQA"),
    ):
        with zipfile.ZipFile(folder / name / archive, "w") as file:
            for number in range(counts[name] // rows_per_image + 1):
                file.writestr(f"{prefix}/{number}.png", picture(f"{name}{number}"))
    with tarfile.open(folder / "mulberry/mulberry_images.tar", "w") as file:
        for number in range(counts["mulberry"] // rows_per_image + 1):
            member, content = tarfile.TarInfo(f"mulberry_images/geo3k/{number}.png"), picture(f"mulberry{number}")
            member.size = len(content)
            file.addfile(member, io.BytesIO(content))


def run(*arguments: object) -> tuple[float, float]:
    """Seconds and peak resident gigabytes of one command."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "gpro_data", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The command failed.")
    return time.monotonic() - started, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[79_000, 790_000])
    parser.add_argument("--rows-per-image", type=int, default=8)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, on 100 rows")
    options = parser.parse_args()
    options.rows, benchmark_items = ([100], 10) if options.tiny else (options.rows, BENCHMARK_ITEMS)

    benchmark = options.scratch / f"benchmark-{benchmark_items}.parquet"
    if not benchmark.exists():
        options.scratch.mkdir(parents=True, exist_ok=True)
        items = [{"question": f"Item {n}?", "image": picture(f"item{n}")} for n in range(benchmark_items)]
        pq.write_table(pa.Table.from_pylist(items), benchmark)
    run("download", "--benchmark", benchmark)

    print("rows | images | first run | peak memory | second run")
    for rows in options.rows:
        corpus, workspace = options.scratch / f"corpus-{rows}-{options.rows_per_image}", options.scratch / "workspace"
        if not corpus.exists():
            write_corpus(corpus, rows, options.rows_per_image)
        shutil.rmtree(workspace, ignore_errors=True)
        command = [
            "ingest",
            "-w",
            workspace,
            "--holdout",
            0.02,
            "--decontaminate",
            "none",
            "--decontaminate",
            benchmark,
        ]
        command += [word for name in SHARES for word in ("--data", f"{name}={corpus / name}")]
        (seconds, peak), (again, _) = run(*command), run(*command)
        print(
            f"{rows:,} | {rows // options.rows_per_image:,} | {seconds:.0f} s | {peak:.2f} GB | {again:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
