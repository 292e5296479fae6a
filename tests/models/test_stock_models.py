"""Models of no family, which run through their own forward pass and `generate`. Their exports are in test_export.py."""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

import gpro_data
from gpro_data.core.errors import GproError, RowError, UsageError
from gpro_data.core.layout import Layout
from gpro_data.core.records import Message
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.models import stock_scoring
from gpro_data.models.backbone.lora import tuned_weights, with_lora
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.backbone.stock_prompts import model_inputs
from gpro_data.models.catalog import resolve_model
from gpro_data.models.generation import Decoder, Request, Sampling, complete, decode
from gpro_data.models.policy import Policy
from gpro_data.models.scoring import Scorer
from support.datasets import digit_rows, noise_image, picture, write_jsonl
from support.tiny_models import save_guessing_student, tiny_internvl, tiny_llava, tiny_paligemma
from support.training import QUICK, colour_questions, train, write_rows

pytestmark = pytest.mark.usefixtures("float32")

ASK = AskSettings(prompt="", max_new_tokens=6, image_fit=ImageFit(max_pixels=100_000))
IMAGES = [noise_image(0, (64, 64)), noise_image(1, (120, 40))]
QUESTIONS = [("Describe the picture in detail.", [0]), ("Title?", [1]), ("Which is larger?", [0, 1])]


@dataclass
class Setup:
    model: object
    reader: PromptReader

    def __post_init__(self):
        self.backbone = self.reader.backbone
        messages = [Message(text, tuple(picture(IMAGES[each]) for each in shown)) for text, shown in QUESTIONS]
        self.contexts = self.reader.read(messages, ASK)

    def generate(self, text, shown):
        content = [*({"type": "image", "image": IMAGES[each]} for each in shown), {"type": "text", "text": text}]
        inputs = self.backbone.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        output = self.model.generate(
            **inputs,
            max_new_tokens=ASK.max_new_tokens,
            suppress_tokens=self.backbone.banned_tokens,
            output_scores=True,
            return_dict_in_generate=True,
        )
        log_probs = self.model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)[0]
        return output.sequences[0, -len(log_probs) :].tolist(), log_probs


def set_up(make):
    model, processor = make()
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    return Setup(model, PromptReader(Backbone(model, processor), cache_bytes=1 << 24))


@pytest.fixture(scope="module", params=[tiny_llava, tiny_internvl, tiny_paligemma])
def setup(request):
    return set_up(request.param)


def test_batched_answers_and_their_scores_are_those_of_generate(setup):
    completions = decode(Policy(setup.reader), setup.contexts, range(3), temperature=0, max_new_tokens=6)
    tokens, log_probs = zip(*(setup.generate(*question) for question in QUESTIONS), strict=True)
    assert tuple(each.tokens for each in completions) == tokens
    scores = Scorer(setup.backbone, None).score(setup.contexts, tokens)
    torch.testing.assert_close(scores.log_probs, torch.cat(log_probs), atol=1e-4, rtol=0)


def test_a_sampled_row_depends_on_its_own_seed_and_cap_alone(setup):
    requests = [Request(setup.contexts[seed % 3], seed, 3 + seed, Sampling(1.0)) for seed in range(5)]

    def answers(rows):
        return {place: each.tokens for place, each in complete(Decoder(Policy(setup.reader), rows), requests)}

    together = answers(5)
    assert together == answers(1) and together[0] != together[3][:3]
    assert all(len(tokens) == 3 + seed or tokens[-1] in setup.backbone.stop_tokens for seed, tokens in together.items())


@pytest.mark.parametrize("vision", [False, True])
def test_adapters_learn_the_same_with_gradient_checkpointing(setup, vision):
    adapted = with_lora(setup.backbone, 2, vision=vision)
    weights = {name: weight.requires_grad_() for name, weight in tuned_weights(adapted, "lora").items()}
    assert any("vision" in name for name in weights) == vision and not tuned_weights(setup.backbone, "lora")
    gradients, kept = [], []
    for recompute in (False, True):
        kept.append(saved := [])
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.numel()) or t, lambda t: t):
            loss = Scorer(adapted, None, recompute).score(setup.contexts[:2], [[5, 6, 7], [8]]).log_probs.sum()
        gradients.append(torch.autograd.grad(loss, list(weights.values()), materialize_grads=True))
    torch.testing.assert_close(*gradients)
    assert sum(kept[1]) < sum(kept[0]) / 2
    learning = {name for name, gradient in zip(weights, gradients[0], strict=True) if gradient.any()}
    assert learning >= {name for name in weights if "language_model" in name and "lora_B" in name}


def test_control_tokens_in_a_question_stay_text(setup):
    backbone, shown = setup.backbone, (picture(IMAGES[0]),)
    token, end = backbone.family.image_token, backbone.tokenizer.eos_token
    odd, plain = setup.reader.read([Message(text, shown) for text in (f"{token} {token} {end}?", "Is it?")], ASK)
    for control in (setup.model.config.image_token_id, backbone.tokenizer.eos_token_id):
        assert odd.prompt.ids.count(control) == plain.prompt.ids.count(control)
    assert model_inputs(backbone, [odd.prompt])["input_ids"][0].tolist() == odd.prompt.ids


@pytest.mark.parametrize(("make", "target"), [(tiny_llava, " 42</s>"), (tiny_internvl, "42<|im_end|>")])
def test_a_target_is_written_as_the_chat_template_writes_a_response(make, target):
    reader = PromptReader(backbone := Backbone(*make()), 0)
    assert backbone.tokenizer.decode(tokens := reader.tokenizer.response("42")) == target
    assert tokens[-1] in backbone.stop_tokens


def test_what_a_model_cannot_do_is_refused_and_not_done_wrongly(monkeypatch):
    setup = set_up(tiny_paligemma)
    (refused,) = setup.reader.read([Message("No image?")], ASK)
    assert isinstance(refused, RowError) and refused.reason == "refused by the model's processor"
    stock_scoring.check_trainable(setup.backbone, setup.contexts[0].prompt)
    continued = stock_scoring._continued
    monkeypatch.setattr(stock_scoring, "_continued", lambda inputs, written, _: continued(inputs, written, "unknown"))
    with pytest.raises(GproError, match="cannot be trained here"):
        stock_scoring.check_trainable(setup.backbone, setup.contexts[0].prompt)


def test_a_model_that_reads_no_images_is_refused_before_it_is_loaded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(GproError, match="does not know as an image-text model"):
        resolve_model(tmp_path, Layout.at(None))


def test_every_stage_works_with_no_extra_setting(tmp_path, query):
    student = save_guessing_student(tmp_path / "student", tiny_internvl, steps=25)
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 16))
    config = gpro_data.TrainConfig().changed(warm_start={"epochs": 1}, ppo={"steps": 1, "batch_size": 2})
    with pytest.raises(UsageError, match="Use --tune lora"):
        gpro_data.improve(student, data, max_new_tokens=4, prompt="plain", config=QUICK)
    result = gpro_data.improve(student, data, max_new_tokens=4, prompt="plain", config=config)
    assert result.test.model.questions and query("SELECT count(*) FROM attributions")[0][0]
    checkpoint = Layout.at(None).checkpoints.latest()
    assert [file.name for file in checkpoint.glob("*.safetensors")] == ["decoder.safetensors"]
    assert all(each.same for each in gpro_data.export().checked)


def test_ppo_trains_the_adapters_and_other_methods_are_refused(tmp_path):
    model, processor = tiny_llava()
    model.save_pretrained(base := tmp_path / "base"), processor.save_pretrained(base)
    rows = write_rows(tmp_path / "rows", base, colour_questions(4, 0))
    result = train(rows, tune="lora", warm_start={"epochs": 0}, ppo={"steps": 2, "kl_weight": 0.1})
    assert all(step["gradient_norm"] > 0 for step in result.ppo) and len(result.ppo) == 2
    assert all(weight.any() for weight in load_file(result.checkpoint / "decoder.safetensors").values())
    for tune in ("gpr", "full"):
        with pytest.raises(UsageError, match="Use --tune lora"):
            gpro_data.train(curriculum=rows, config=QUICK, tune=tune)
