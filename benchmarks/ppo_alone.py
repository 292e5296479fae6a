"""Whether PPO by itself learns a task that needs a slow path, and what the cost weight does to the routes.

    python benchmarks/ppo_alone.py SCRATCH_FOLDER

The student is a tiny frozen Qwen2.5-VL that answers anything with a random digit from 1 to 4. The right digit is the
number of the image's colour. There is no warm start, and the last weights are tested, on images of their own.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch

import gpro_data
from support.tiny_models import save_guessing_student
from support.training import colour_questions, write_rows

SEEDS, COST_WEIGHTS = (0, 1, 2), (0.1, 0.7)
CONFIG = gpro_data.TrainConfig(tune="gpr").changed(
    warm_start={"epochs": 0},
    ppo={"steps": 60, "batch_size": 16, "learning_rate": 5e-3, "controller_learning_rate": 5e-3, "validations": 0},
)


def describe(model, questions):
    assistant = gpro_data.load(model, prompt="plain", max_new_tokens=4)
    replies = [assistant.ask(question.text, question.pictures[0].read()) for question in questions]
    right = fmean(reply.text == question.answers[0] for reply, question in zip(replies, questions, strict=True))
    routes = "".join(token for reply in replies for token in reply.routes or "0")
    slow = 1 - routes.count("0") / len(routes)
    return f"{right:.0%} right, {fmean(reply.tokens for reply in replies):.1f} tokens, {slow:.0%} slow"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, for one step")
    options = parser.parse_args()
    scratch, seeds, rows, tests, config = options.scratch.resolve(), SEEDS, 128, 200, CONFIG
    if options.tiny:
        seeds, rows, tests, config = SEEDS[:1], 4, 2, CONFIG.changed(ppo={"steps": 1, "batch_size": 2})
    torch.set_num_threads(1)
    student = save_guessing_student(scratch / "student")
    curriculum, test = (
        write_rows(scratch / "rows", student, colour_questions(rows, seed=0)),
        colour_questions(tests, seed=1),
    )
    print(f"base: {describe(student, test)}", flush=True)
    for weight in COST_WEIGHTS:
        for seed in seeds:
            config = config.changed(seed=seed, reward={"cost_weight": weight})
            result = gpro_data.train(curriculum=curriculum, config=config, workspace=scratch / "workspace")
            print(f"cost weight {weight}, seed {seed}: {describe(result.checkpoint, test)}", flush=True)


if __name__ == "__main__":
    main()
