"""Ingest real text rows of ViRL39K and MathV360K, laid out as published, and check what comes out.

    python benchmarks/real_rows.py ROWS_FOLDER

The folder holds virl39k.jsonl (with `answer_unboxed`) and mathv360k.json. A row is right if its gold is unchanged,
a letter gold has its option where options are lettered, and question and options together are the original text,
minus option labels and the pieces that are listed for you to read.
"""

import argparse
import difflib
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import gpro_data
from support.published import lay_out


def words(text):
    return re.findall(r"[^\W_]+|[^\w\s\\]", re.sub(r"(?<!\\)\\n(?![a-z])", "\n", text))


def read_rows(folder):
    virl = [json.loads(line) for line in (folder / "virl39k.jsonl").read_text(encoding="utf-8").splitlines()]
    return virl, json.loads((folder / "mathv360k.json").read_bytes())


def made_up_rows():
    question = "<image>\nWhich bar is the tallest?\nChoices:\n(A) red\n(B) blue"
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "The answer is B"}]
    return (
        [{"question": question, "answer_unboxed": "A", "qid": "K12-1", "source": "K12", "category": "Charts"}],
        [{"id": "identity_1", "image": "DVQA/1.png", "conversations": turns}],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("folder", type=Path, nargs="?")
    given.add_argument("--tiny", action="store_true", help="only check that this runs, on generated data")
    options = parser.parse_args()
    virl, mathv = made_up_rows() if options.tiny else read_rows(options.folder)
    virl = [
        row | {"answer": f"\\boxed{{{row['answer_unboxed']}}}", "image": [f"images/{row['qid']}.png"]} for row in virl
    ]
    originals = {
        "virl39k": [(row["question"], row["answer_unboxed"]) for row in virl],
        "mathv360k": [(asked["value"], said["value"][14:]) for asked, said in (row["conversations"] for row in mathv)],
    }
    with tempfile.TemporaryDirectory() as scratch:
        data = [
            f"{name}={lay_out(Path(scratch, name), name, rows)}"
            for name, rows in (("virl39k", virl), ("mathv360k", mathv))
        ]
        for source in gpro_data.ingest(data, decontaminate="none", workspace=scratch):
            print(f"{source.source}: {source.read} read, {source.kept} kept, rejected {source.rejected}")
        samples = gpro_data.sql("FROM samples", workspace=scratch)

    removed, wrong = Counter(), []
    for row in samples.itertuples():
        text, gold = originals[row.source][row.position - 1]
        before, after = words(text), words("\n".join([row.question, *row.choices]))
        edits = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
        removed.update(re.sub(r"\b[A-H]\b", "X", " ".join(before[a:b])) for kind, a, b, *_ in edits if kind == "delete")
        letters = re.findall(r"(?:^|\s)\(?([A-H])[.)] ?\S", text)
        lacks_options = {"A", "B", gold} <= set(letters) and len(row.choices) <= ord(gold) - ord("A")
        remaining = iter(before)
        if row.answer != gold.strip() or lacks_options or not all(word in remaining for word in after):
            wrong.append((row.source, row.position))
    for piece, count in removed.most_common():
        print(f"{count:5} removed: {piece}")
    print(f"{len(samples) - len(wrong)} of {len(samples)} right", wrong or "")


if __name__ == "__main__":
    main()
