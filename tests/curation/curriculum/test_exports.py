import json
import re
import runpy
import shutil
import subprocess
import sys

import datasets
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import gpro_data
from gpro_data.core.records import Question
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.curation.curriculum.exports import EXPORTS, most_prompt_tokens
from gpro_data.curation.export_rewards import verl_reward
from gpro_data.data.images.pixels import decode_image
from support.datasets import noise_image, picture

ASK = AskSettings(prompt="{{ question }} Think.", max_new_tokens=9, image_fit=ImageFit(max_pixels=3136, multiple=28))
ABOUT = {"source": "s", "kind": "solved", "sample_id": "0", "split": "train", "index": 0}
PICTURES = (picture(noise_image(0, (200, 200))), picture(noise_image(1)))


def reward_of(folder):
    return runpy.run_path(str(folder / "reward.py"))["compute_score"]


@pytest.mark.parametrize(
    ("text", "images", "for_trl"),
    [
        ("How many?", 1, "How many? Think."),
        ("Is <image> like <image>?", 2, "Is [image 1] like [image 2]? Think."),
        (
            "What do <image>, <image> and <video> mean in HTML?",
            1,
            "What do [image], [image] and [video] mean in HTML? Think.",
        ),
        ("What is <audio> for?", 1, "What is [audio] for? Think."),
        ("What is <image>?", 0, "What is [image]? Think."),
    ],
)
def test_each_trainer_gets_as_many_markers_as_it_expects(text, images, for_trl):
    question = Question(text, ("2",), pictures=PICTURES[:images])
    trl, verl, easyr1 = (EXPORTS[name].row(question, ASK, ABOUT) for name in ("trl", "verl", "easyr1"))
    assert trl["prompt"] == [{"role": "user", "content": for_trl}]
    assert verl["prompt"][0]["content"].count("<image>") == easyr1["problem"].count("<image>") == images
    assert "Think." not in easyr1["problem"]
    assert [decode_image(image["bytes"]).size for image in verl["images"]] == [(56, 56)] * images


def test_easyr1_gets_an_options_letter():
    row = EXPORTS["easyr1"].row(Question("Which?", ("blue",), ("red", "blue")), ASK, ABOUT)
    assert (row["answer"], row["problem"]) == ("B", "Which?\nA. red\nB. blue")


# Loads a reward as both trainers do, and calls it with the arguments on stdin.
CALL_REWARD = """
import importlib.util, json, sys
assert importlib.util.find_spec("gpro_data") is None
spec = importlib.util.spec_from_file_location("custom_reward_fn", "reward.py")
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
print(json.dumps([getattr(module, sys.argv[1])(**given) for given in json.load(sys.stdin)]))
"""


def test_verl_and_easyr1_rows_are_graded_by_their_reward_files_without_gpro_data(mined, tmp_path):
    def rewards(format, function, calls):
        shutil.copy(exports / format / "reward.py", tmp_path)
        command = [sys.executable, "-I", "-S", "-c", CALL_REWARD, function]
        return json.loads(subprocess.check_output(command, input=json.dumps(calls), text=True))

    gpro_data.attribute("probe")
    exports = gpro_data.build_curriculum(12, formats=["verl", "easyr1"]).folder / "exports"
    verl, easyr1 = (pq.read_table(exports / name / "train.parquet").to_pylist() for name in ("verl", "easyr1"))
    assert [row["extra_info"]["index"] for row in verl] == list(range(12))
    gold = verl[0]["reward_model"]["ground_truth"]
    responses = (f"\\boxed{{{gold}}}", "\\boxed{99}")
    given = {"data_source": verl[0]["data_source"], "ground_truth": gold, "extra_info": verl[0]["extra_info"]}
    assert rewards("verl", "compute_score", [given | {"solution_str": each} for each in responses]) == [1, 0]
    inputs = [{"response": each, "ground_truth": easyr1[0]["answer"]} for each in responses]
    assert [each["overall"] for each in rewards("easyr1", "main", [{"reward_inputs": inputs}])[0]] == [1, 0]
    usage = (exports / "verl/README.md").read_text()
    assert "reward.custom_reward_function.path=" in usage and re.search(r"max_prompt_length=\d+ ", usage)
    # What the reward files of earlier exports import.
    assert verl_reward(solution_str=responses[0], **given) == 1


def test_the_prompt_limit_holds_a_large_image():
    ask = ASK.model_copy(update={"image_fit": ImageFit(max_pixels=1280 * 28 * 28, multiple=28)})
    question = Question("How many?", ("2",), pictures=(picture(Image.new("RGB", (840, 840))),))
    assert 900 + 20 < most_prompt_tokens(question, ask, EXPORTS["verl"].row(question, ask, ABOUT)["images"]) < 1300


def test_trl_takes_a_real_grpo_step_on_the_export(curriculum, student, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import trl

    folder = curriculum / "exports" / "trl"
    settings = trl.GRPOConfig(
        output_dir=tmp_path,
        max_steps=1,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=2,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        generation_kwargs={"top_k": 0, "top_p": 1.0, "temperature": 1.0},
    )
    rows = datasets.load_dataset(str(folder), split="train")
    trainer = trl.GRPOTrainer(str(student), reward_of(folder), args=settings, train_dataset=rows)
    before = trainer.model.get_output_embeddings().weight.clone()
    trainer.train()
    assert 0 < trainer.state.log_history[0]["reward"] < 1
    assert not torch.equal(before, trainer.model.get_output_embeddings().weight)
