"""Quick training runs, and curricula written row by row."""

import random
from collections import Counter
from dataclasses import replace

from PIL import Image
from safetensors.torch import load_file

import gpro_data
from gpro_data.core.hashing import content_key
from gpro_data.core.layout import Layout
from gpro_data.core.records import Kind, Question
from gpro_data.curation.curriculum.targets import Target
from gpro_data.curation.curriculum.writing import Entry, shard_names, write_curriculum
from gpro_data.data.curriculum_folder import Manifest
from gpro_data.models.catalog import resolve_model

from .datasets import picture

QUICK = gpro_data.TrainConfig(tune="gpr").changed(
    warm_start={"epochs": 2, "batch_size": 12},
    ppo={"steps": 3, "batch_size": 4, "rollouts": 4},
    runtime={"save_every_seconds": 0},
)
COLOURS = {"1": (220, 40, 40), "2": (40, 200, 60), "3": (50, 60, 230), "4": (235, 225, 60)}


class Killed(BaseException):
    pass


def train(curriculum, workspace=None, *, processes=None, model=None, loader=None, **changes):
    config = QUICK.changed(**changes)
    return gpro_data.train(
        curriculum=curriculum, config=config, workspace=workspace, processes=processes, model=model, loader=loader
    )


def weights(result):
    return {name: w for file in result.checkpoint.glob("*.safetensors") for name, w in load_file(file).items()}


def gradient_norms(result):
    return [step["gradient_norm"] for step in result.warm_start + result.ppo if "gradient_norm" in step]


def colour_questions(count, seed):
    """The answer is the number of the image's colour. A student that guesses can learn it only by a slow path."""
    rng, questions = random.Random(seed), []
    for number in range(count):
        answer = str(number % 4 + 1)
        colour = tuple(min(255, max(0, value + rng.randint(-35, 35))) for value in COLOURS[answer])
        questions.append(
            Question("What number is this colour?", (answer,), pictures=(picture(Image.new("RGB", (56, 56), colour)),))
        )
    return questions


def write_rows(folder, model, train, validation=(), order="shuffled", max_new_tokens=4, target=None, held=None):
    splits = {
        split: [
            Entry(q, "test", None, Kind.PERCEPTION, None, None, None, [], [Target(target or q.answers[0], "answer")])
            for q in rows
        ]
        for split, rows in {"train": train, "validation": validation}.items()
        if rows
    }
    splits["train"] = [replace(entry, held=held) for entry in splits["train"]]
    manifest = Manifest(
        id=content_key([question.sample_id for question in (*train, *validation)], order, held)[:12],
        target_origins=Counter(entry.origin for entry in splits["train"]),
        model=str(model),
        ask=resolve_model(model, Layout.at(folder)).asked("plain", max_new_tokens),
        seed=0,
        order=order,
        rows=len(train),
        distinct_rows=len(train),
        kinds={Kind.PERCEPTION: len(train)},
        sources={"test": len(train)},
        teachers={},
        decontamination={},
        notes=[],
        validation_rows=len(validation),
        prompt_hash="",
        teacher_keys={},
        licences={},
        selection={},
        targets="answers",
        exports={},
        files={split: shard_names(split, len(rows)) for split, rows in splits.items()},
    )
    write_curriculum(folder, manifest, splits)
    return folder
