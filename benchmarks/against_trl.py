"""Rollouts trained a second on SmolVLM-256M: `train`'s PPO beside TRL's GRPOTrainer with LoRA.

    python benchmarks/against_trl.py chartqa/train.jsonl SCRATCH_FOLDER

Both get the same questions, each with an image that it has not seen, and the same pixels, prompt, token cap,
temperature and grader, with 8 rollouts a question. Set-up is left out for both. TRL is first tried on one question in
each of several settings, and then timed in the fastest. It has no KL term here, which spares it a pass that
`--tune gpr` makes. PPO runs with the defaults of `--tune lora` and of `--tune gpr`. The first gives a question its last
four rollouts only if its first four disagree, so both the seconds a rollout and the seconds a question are shown.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from statistics import fmean

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import datasets
import peft
import torch
import transformers
import trl

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.core.records import Kind, Question
from gpro_data.data.curriculum_folder import Example
from gpro_data.data.images.pixels import prepare_image
from gpro_data.grading import grade
from gpro_data.models.assistant import picture_from
from gpro_data.models.catalog import resolve_model
from gpro_data.models.hub import model_folder
from gpro_data.training.distributed import ProcessGroup
from gpro_data.training.ppo.algorithm import PPO
from gpro_data.training.trainer import Trainer
from support.datasets import digit_rows, write_jsonl
from support.tiny_models import save_guessing_student

MODEL, ROLLOUTS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8
# Dtype, attention kernel, and rollouts in one backward pass.
TRL_SETTINGS = [("bfloat16", "sdpa", 8), ("bfloat16", "eager", 8), ("bfloat16", "sdpa", 2), ("float32", "sdpa", 8)]


def read_questions(path, count):
    rows = {row["image"]: row for row in map(json.loads, path.read_text(encoding="utf-8").splitlines())}
    return [
        Question(row["question"], (str(row["answer"]),), pictures=(picture_from(path.parent / image),))
        for image, row in list(rows.items())[:count]
    ]


def time_ppo(name, tune, questions, cap):
    """Seconds, rollouts, and their mean length. The model is loaded afresh, so that it has seen no image."""
    model = gpro_data.load(name, prompt="plain", max_new_tokens=cap)
    examples = [Example(question, Kind.REASONING, question.answers) for question in questions]
    config = gpro_data.TrainConfig(tune=tune).changed(ppo={"epochs": 1})
    ppo = PPO(Trainer(model.policy, examples, model.settings, config, ProcessGroup()))
    started = time.perf_counter()
    steps = [ppo.step(step) for step in range(ppo.steps)]
    return time.perf_counter() - started, sum(step["rollouts"] for step in steps), fmean(s["length"] for s in steps)


def time_trl(name, ask, questions, scratch, dtype, attention, micro_batch):
    """Seconds a rollout, and their mean length."""
    folder, fit = model_folder(name), ask.image_fit
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}} if fit.square else {}
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=getattr(torch, dtype), attn_implementation=attention
    )
    processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left", **one_tile)
    rows = [
        {
            "prompt": [{"role": "user", "content": q.text}],
            "image": prepare_image(q.pictures[0], fit),
            "answer": q.answers[0],
        }
        for q in questions
    ]
    lengths = []

    def reward(completions, completion_ids, answer, **_):
        lengths.extend(map(len, completion_ids))
        return [
            float(grade(turns[0]["content"], gold).correct) for turns, gold in zip(completions, answer, strict=True)
        ]

    settings = trl.GRPOConfig(
        output_dir=scratch / "trl",
        max_steps=len(questions),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=ROLLOUTS // micro_batch,
        num_generations=ROLLOUTS,
        max_completion_length=ask.max_new_tokens,
        beta=0,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,  # The weights are in the dtype already, so autocasting would only add work.
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    # On the decoder alone, so that no gradient goes through the vision tower.
    lora = peft.LoraConfig(r=16, target_modules=r".*(text|language)_model.*\.(q|v)_proj")
    trainer = trl.GRPOTrainer(
        model,
        reward,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=processor,
        peft_config=lora,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    started = time.perf_counter()
    trainer.train()
    return (time.perf_counter() - started) / len(lengths), fmean(lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("scratch", type=Path, help="a new folder")
    parser.add_argument("--questions", type=int, default=16, help="a multiple of 16, which is a default step")
    parser.add_argument("--trl-questions", type=int, help="time TRL on only the first so many")
    parser.add_argument(
        "--trl-setting", type=int, choices=range(len(TRL_SETTINGS)), help="try no other of TRL_SETTINGS"
    )
    parser.add_argument("--cap", type=int, default=64)
    parser.add_argument("--only-ppo", action="store_true", help="leave TRL out")
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, on a tiny model")
    options = parser.parse_args()
    if options.tiny == bool(options.data):
        parser.error("give either a data file or --tiny")
    if options.questions % 16:
        parser.error("--questions must be a multiple of 16, or a step would see some images twice")
    name, settings = MODEL, TRL_SETTINGS if options.trl_setting is None else [TRL_SETTINGS[options.trl_setting]]
    if options.tiny:
        name, settings = str(save_guessing_student(options.scratch / "student")), TRL_SETTINGS[:1]
        data = write_jsonl(options.scratch / "rows.jsonl", digit_rows(options.scratch, 2))
        vars(options).update(data=data, questions=1, cap=4)
    *questions, spare = read_questions(options.data, options.questions + 1)

    ours = {}
    for tune in ("lora", "gpr"):
        seconds, rollouts, length = time_ppo(name, tune, questions, options.cap)
        ours[tune] = seconds / rollouts, seconds / len(questions)
        print(f"PPO, --tune {tune}: {seconds / rollouts:.3f} s each for {rollouts:.0f} rollouts of {length:.0f} tokens")
    if options.only_ppo:
        return

    ask, trials = resolve_model(name, Layout.at(None)).asked("plain", options.cap), {}
    for setting in settings:  # A lone trial still warms TRL up.
        trials[setting], _ = time_trl(name, ask, [spare], options.scratch, *setting)
        print(f"TRL on one question, {setting}: {trials[setting]:.2f} s a rollout", flush=True)
    theirs, length = time_trl(
        name, ask, questions[: options.trl_questions], options.scratch, *min(trials, key=trials.get)
    )
    print(f"TRL in the fastest setting tried: {theirs:.2f} s a rollout of {length:.0f} tokens")
    for tune, (rollout, question) in ours.items():
        print(
            f"With --tune {tune}, PPO is {theirs / rollout:.1f} times as fast a rollout, and "
            f"{theirs * ROLLOUTS / question:.1f} times a question."
        )


if __name__ == "__main__":
    main()
