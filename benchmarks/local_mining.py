"""`mine` beside a batched `transformers.generate` script that does the same job.

    python benchmarks/local_mining.py QUESTIONS.jsonl... [--rows 100] [--model smolvlm-256m]

Both use the same weights, dtype, prompt, pixels, token cap and grader. Loading the model is not timed; reading
images, grading and (for `mine`) ingesting and storing are. The job is one greedy attempt per row, then four
sampled attempts on each failure. With --greedy, the script's first phase is also set beside a `mine` of its own.

`mine` encodes an image once for all its questions, so its gain differs from file to file. Quote the smallest.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch
import transformers

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.core.records import Picture, Question
from gpro_data.data.images.pixels import prepare_image
from gpro_data.grading import Outcome, grade
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.catalog import resolve_model
from gpro_data.models.decoding.batch import Batch
from gpro_data.models.devices import place_model
from gpro_data.models.hub import model_folder
from gpro_data.prompts.templates import student_message
from support.datasets import digit_rows, write_jsonl
from support.tiny_models import save_guessing_student

ROLLOUTS = 4


@torch.no_grad()
def generate_script(model, processor, ask, rows, batch_size):
    """Seconds for the greedy phase, seconds in all, and the number of failures."""

    def responses(batch, **sampling):
        texts, images = [], []
        for row in batch:
            question = Question(row["question"], (row["answer"],), tuple(row.get("choices") or ()))
            content = [{"type": "image"}, {"type": "text", "text": student_message(ask.prompt, question).text}]
            texts.append(
                processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            )
            images.append([prepare_image(Picture("", Path(row["image"]).read_bytes), ask.image_fit)])
        options = {"do_resize": False} | ({"do_image_splitting": False} if ask.image_fit.square else {})
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt", **options)
        output = model.generate(**inputs.to(model.device), max_new_tokens=ask.max_new_tokens, **sampling)
        output = output[:, inputs["input_ids"].shape[1] :]
        truncated = (output != processor.tokenizer.eos_token_id).all(-1).tolist()
        return list(zip(processor.batch_decode(output, skip_special_tokens=True), truncated, strict=True))

    def is_failure(row, response):
        """As in `mine`, a response cut off before its answer gets no sampled attempts."""
        text, truncated = response
        verdict = grade(text, row["answer"], choices=row.get("choices"), question=row["question"], truncated=truncated)
        return not verdict.correct and not (truncated and verdict.outcome is Outcome.NO_ANSWER)

    started, failures = time.monotonic(), []
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        answers = responses(batch, do_sample=False, repetition_penalty=1.0)
        failures += [row for row, response in zip(batch, answers, strict=True) if is_failure(row, response)]
    greedy = time.monotonic() - started
    print(f"generate: greedy phase done in {greedy:.1f} s", file=sys.stderr, flush=True)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    for start in range(0, len(failures), batch_size // ROLLOUTS):
        batch = failures[start : start + batch_size // ROLLOUTS]
        for place, response in enumerate(responses(batch, num_return_sequences=ROLLOUTS, **sampling)):
            is_failure(batch[place // ROLLOUTS], response)
    return greedy, time.monotonic() - started, len(failures)


def timed_mine(spec, ask, data, rollouts):
    """Seconds, failures, and the seconds inside the vision tower, the prompts' pass and the decode steps."""
    loader, parts = gpro_data.ModelLoader(), Counter()
    loader.load(spec)
    watched = [(Backbone, name, "vision tower") for name in ("encode_trunks", "encode_rest")]
    watched += [(PromptReader, "_prefill", "prompts"), (Batch, "run", "decoding")]

    def clocked(function, part):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = function(*arguments, **options)
            parts[part] += time.perf_counter() - started
            return result

        return call

    with tempfile.TemporaryDirectory() as workspace, ExitStack() as patches:
        for owner, name, part in watched:
            patches.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name), part)))
        started = time.monotonic()
        asking = {"prompt": ask.prompt, "max_new_tokens": ask.max_new_tokens, "rollouts": rollouts}
        result = gpro_data.mine(spec.name, data, workspace=workspace, loader=loader, **asking)
        return time.monotonic() - started, result.run.failed, parts


def compare_on(file, spec, ask, options, scratch):
    """How many times as long `generate` takes as `mine` for the default job."""
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n") if line.strip()][: options.rows]
    rows = [row | {"image": str(file.resolve().parent / row["image"])} for row in rows]
    data = write_jsonl(scratch / "chosen.jsonl", rows)
    print(f"{file}: {len(rows)} rows about {len({row['image'] for row in rows})} images", flush=True)

    seconds, failures, parts = timed_mine(spec, ask, data, ROLLOUTS)
    print(f"  mine, default job: {seconds:.1f} s, {failures} failures", flush=True)
    if not torch.cuda.is_available():  # On a GPU, kernels finish after their calls return.
        print("    " + ", ".join(f"{part} {spent / seconds:.1%}" for part, spent in parts.items()), flush=True)
    if options.only_mine:
        return None

    placement, folder = place_model(spec), model_folder(spec.location)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=placement.dtype).to(placement.device)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    greedy, total, failures = generate_script(model, processor, ask, rows, options.batch_size)
    print(f"  generate, default job: {total:.1f} s, {failures} failures ({total / seconds:.2f} times mine's)")
    if options.greedy:
        alone, _, _ = timed_mine(spec, ask, data, 0)
        print(f"  greedy only: mine {alone:.1f} s, generate {greedy:.1f} s ({greedy / alone:.2f} times mine's)")
    return total / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("files", type=Path, nargs="*", default=[])
    given.add_argument("--tiny", action="store_true", help="only check that this runs, on a tiny model")
    parser.add_argument("--rows", type=int, default=100, help="how many rows to take from the start of each file")
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--batch-size", type=int, default=16, help="sequences in one call of generate")
    parser.add_argument("--only-mine", action="store_true", help="time and profile the default job alone")
    parser.add_argument("--greedy", action="store_true", help="also time the greedy attempts alone")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.tiny:
            options.model = save_guessing_student(scratch / "student")
            options.files = [write_jsonl(scratch / f"{n}.jsonl", digit_rows(scratch, 2, first=n)) for n in (0, 2)]
        spec = resolve_model(options.model, Layout.at(None))
        ask = spec.asked("plain", 4) if options.tiny else spec.ask
        ratios = [compare_on(file, spec, ask, options, scratch) for file in options.files]
    if not options.only_mine:
        print(f"On every file, mine is at least {min(ratios):.2f} times as fast.")


if __name__ == "__main__":
    main()
