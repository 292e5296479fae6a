"""What must hold of the decode loop and the GPR modules, on tiny Qwens and on the real SmolVLM-256M."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
import transformers
from PIL import Image

from gpro_data.core.errors import RowError
from gpro_data.core.records import Message, Picture, Route
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.data.charts import draw_chart, invent_charts
from gpro_data.data.images.pixels import prepare_image
from gpro_data.models.backbone.chat_template import render_chat
from gpro_data.models.backbone.lora import tuned_weights, with_lora
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.checkpoint import GPRShape
from gpro_data.models.decoding.schedule import StepSchedule
from gpro_data.models.generation import decode
from gpro_data.models.gpr.modules import GPRModules
from gpro_data.models.hub import model_folder
from gpro_data.models.policy import Policy
from gpro_data.models.scoring import Scorer
from gpro_data.training.ppo.rollouts import replay
from support.datasets import noise_image, picture
from support.recording import recorded
from support.tiny_models import tiny_gemma4, tiny_qwen, tiny_qwen3, tiny_qwen35

TOKENS = 12


@dataclass
class Setup:
    model: object
    reader: PromptReader
    ask: AskSettings
    messages: list
    processor_options: dict

    def __post_init__(self):
        self.contexts = self.reader.read(self.messages, self.ask)

    def decode(self, gpr=None, rows=None, temperature=0, **options):
        rows = range(len(self.contexts)) if rows is None else rows
        contexts = [self.contexts[row] for row in rows]
        return decode(
            Policy(self.reader, gpr), contexts, rows, temperature=temperature, max_new_tokens=TOKENS, **options
        )

    def gpr(self, spread=0.0):
        """With a spread, the paths and controllers really change the output. The window is short, so it slides."""
        backbone = self.reader.backbone
        shape = GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count).model_copy(update={"window": 4})
        torch.manual_seed(0)
        gpr = GPRModules(shape)
        for layer in gpr.layers:
            for linear in (layer.perception.out, layer.reasoning.out, layer.controller.head):
                linear.weight.data += spread * torch.randn_like(linear.weight)
        for name, weight in gpr.named_parameters():
            if "norm" in name or "mlp.0" in name:
                weight.data += spread * torch.randn_like(weight)
        return gpr

    def inputs(self, message):
        """From transformers' own processor."""
        backbone, parts = self.reader.backbone, message.parts()
        content = [{"type": "image"} if isinstance(p, Picture) else {"type": "text", "text": p} for p in parts]
        text = render_chat(backbone.processor, [{"role": "user", "content": content}])
        images = [prepare_image(each, self.ask.image_fit) for each in message.pictures]
        return backbone.processor(text=text, images=images or None, return_tensors="pt", **self.processor_options)

    def generate(self, message):
        backbone, inputs = self.reader.backbone, self.inputs(message)
        output = self.model.generate(
            **inputs, do_sample=False, max_new_tokens=TOKENS, suppress_tokens=backbone.banned_tokens
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.fixture(
    scope="module", params=["qwen2.5-vl", "qwen3-vl", "qwen3.5", "gemma-4-e2b", "gemma-4-12b", "gemma-4-31b", "smolvlm"]
)
def setup(request, tmp_path_factory):
    if request.param == "smolvlm":
        folder = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        processor = transformers.AutoProcessor.from_pretrained(folder)
        fit = ImageFit(max_pixels=512 * 512, square=True)
        options = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    elif request.param.startswith("gemma"):
        model, processor = tiny_gemma4(request.param.removeprefix("gemma-4-"))
        fit, options = ImageFit(max_pixels=70 * 48 * 48, multiple=48, fill=True), {"do_resize": False}
    elif request.param.startswith("qwen3"):
        make = tiny_qwen3 if request.param == "qwen3-vl" else tiny_qwen35
        (model, processor), fit = make(), ImageFit(max_pixels=30 * 32 * 32, multiple=32)
        options = {"size": {"shortest_edge": 4 * 32 * 32, "longest_edge": fit.max_pixels}}
    else:
        (model, processor), fit, options = tiny_qwen(), ImageFit(max_pixels=30 * 28 * 28, multiple=28), {}
    path = tmp_path_factory.mktemp("chart") / "chart.png"
    draw_chart(next(invent_charts(1, seed=0))[0], path)
    with Image.open(path) as drawn:
        chart, wide = picture(drawn.convert("RGB")), picture(noise_image(1, (170, 60)))
    messages = [
        Message("Describe the chart in detail.", (chart,)),
        Message("Title?", (chart,)),
        Message(" Write a long story about the sea, without any pictures at all.\n"),
        Message("How does <image> differ from <image>?", (wide, chart)),
    ]
    reader = PromptReader(Backbone(model, processor), cache_bytes=1 << 28)
    return Setup(model, reader, AskSettings(prompt="", max_new_tokens=TOKENS, image_fit=fit), messages, options)


def only_tiny(setup):
    if setup.reader.backbone.layer_count > 4:
        pytest.skip("On a full-size model this takes long, and runs no other code.")


def test_the_decode_loop_matches_generate_token_for_token(setup):
    ours = [completion.tokens for completion in setup.decode()]
    assert ours == [setup.generate(message) for message in setup.messages]
    assert len(set(map(tuple, ours))) == len(ours)


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_untrained_gpr_model_equals_its_base(setup, temperature):
    if temperature:
        only_tiny(setup)
    routed = setup.decode(setup.gpr(), temperature=temperature)
    assert [c.tokens for c in routed] == [c.tokens for c in setup.decode(temperature=temperature)]
    assert set(torch.cat([c.trace.routes for c in routed]).unique().tolist()) == set(Route)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_padded_equals_alone(setup, temperature):
    if not temperature:
        only_tiny(setup)
    gpr = setup.gpr(spread=0.2)
    together = setup.decode(gpr, temperature=temperature)
    assert [c.tokens for c in together] != [c.tokens for c in setup.decode(temperature=temperature)]
    for row, padded in enumerate(together):
        (alone,) = setup.decode(gpr, [row], temperature)
        assert alone.tokens == padded.tokens
        assert torch.equal(alone.trace.routes, padded.trace.routes)
        torch.testing.assert_close(alone.trace.log_probs, padded.trace.log_probs, atol=5e-4, rtol=0)


@pytest.mark.parametrize("variant", ["plain", "chunked, recomputed and through the prompts"])
def test_replayed_rollouts_give_ratio_one(setup, variant, monkeypatch):
    if variant != "plain":
        only_tiny(setup)
    backbone, gpr = setup.reader.backbone, setup.gpr(spread=0.2)
    rows = [0, 1, 2, 3, 0]
    completions = setup.decode(gpr, rows, temperature=0.7)
    scorer, contexts = Scorer(backbone, gpr), setup.contexts
    if variant != "plain":
        monkeypatch.setattr("gpro_data.models.scoring.LOGITS_AT_ONCE", 5 * backbone.vocabulary_size)
        scorer, contexts = Scorer(backbone, gpr, recompute=True), [replace(each, segments=()) for each in contexts]
    responses, traces = [c.tokens for c in completions], [c.trace for c in completions]
    sizes, logits = [], Backbone.logits
    monkeypatch.setattr(Backbone, "logits", lambda self, hidden: sizes.append(len(hidden)) or logits(self, hidden))
    scores = replay(scorer, [contexts[row] for row in rows], completions, temperature=0.7)
    assert max(sizes) == (sum(map(len, responses)) if variant == "plain" else 5)
    assert torch.equal(scores.routes, torch.cat([trace.routes for trace in traces]))
    for name in ("log_probs", "route_log_probs"):
        ratio = (getattr(scores, name) - torch.cat([getattr(c.trace, name) for c in completions])).exp()
        torch.testing.assert_close(ratio, torch.ones_like(ratio), atol=5e-4, rtol=0)
    (scores.log_probs.sum() + scores.route_log_probs.sum()).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in gpr.parameters())


def test_adapters_compute_what_pefts_do_under_the_same_names(setup):
    import peft

    only_tiny(setup)
    backbone = setup.reader.backbone
    adapted = with_lora(backbone, 4, vision=True)
    weights = tuned_weights(adapted, "lora")
    for weight in weights.values():
        weight.data.normal_(std=0.1)
    tower = "visual." if hasattr(setup.model.model, "visual") else ""
    names = {
        name.replace("vision.", tower, 1) if name.startswith("vision.") else f"language_model.{name}": weight
        for name, weight in weights.items()
    }
    linears = sorted({name.partition(".lora_")[0] for name in names})
    assert not any("patch_embedder" in name for name in linears), "or the backward pass would cross the whole tower"
    stock = peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, lora_alpha=8, target_modules=linears), copy.deepcopy(setup.model)
    )
    assert set(names) == {name for name, _ in stock.model.named_parameters() if ".lora_" in name}
    stock.model.load_state_dict(names, strict=False)
    with_adapters = replace(setup, model=stock, reader=setup.reader.fork(adapted))
    ours = [completion.tokens for completion in with_adapters.decode()]
    assert ours == [with_adapters.generate(message) for message in setup.messages] != [c.tokens for c in setup.decode()]


def stock_log_probs(setup, message, response):
    inputs, written = setup.inputs(message), torch.tensor([response[:-1]])
    for name, tail in {"input_ids": written, "attention_mask": 1, "mm_token_type_ids": 0}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(written) + tail], 1)
    logits = setup.model(**inputs).logits[0, -len(response) :]
    logits[:, setup.reader.backbone.banned_tokens] = -1e9
    return logits.log_softmax(-1)[range(len(response)), response]


def test_training_gets_the_gradients_of_the_stock_forward_pass(setup):
    only_tiny(setup)
    backbone, responses = setup.reader.backbone, [[5, 6, 7], [8, 9], [10, 11, 12, 13], [14, 15]]
    weights = list(backbone.stack.requires_grad_().parameters())
    try:
        contexts = [replace(context, segments=()) for context in setup.contexts]
        ours = Scorer(backbone, None, recompute=True).score(contexts, responses).log_probs
        stock = torch.cat([stock_log_probs(setup, *row) for row in zip(setup.messages, responses, strict=True)])
        torch.testing.assert_close(ours, stock, atol=1e-3, rtol=0)
        for found, expected in zip(*(torch.autograd.grad(each.sum(), weights) for each in (ours, stock)), strict=True):
            assert (found - expected).norm() <= 5e-3 * expected.norm() + 1e-5
    finally:
        backbone.stack.requires_grad_(False)


def test_a_step_that_is_recorded_once_and_replayed_decodes_the_same(setup, monkeypatch):
    only_tiny(setup)
    gpr = setup.gpr(spread=0.2)
    early = {completion.tokens[2] for completion in setup.decode(gpr, temperature=0.8)[:2]}
    monkeypatch.setattr(setup.reader.backbone, "stop_tokens", early)
    expected = setup.decode(gpr, temperature=0.8)
    assert len({len(completion.tokens) for completion in expected}) > 1
    replayed = setup.decode(
        gpr, temperature=0.8, schedule=StepSchedule(check_every=2, page_tokens=16, replayed=recorded)
    )
    for ours, theirs in zip(replayed, expected, strict=True):
        assert ours.tokens == theirs.tokens
        torch.testing.assert_close(vars(ours.trace), vars(theirs.trace), atol=5e-4, rtol=0)


def test_a_row_without_an_image_never_takes_the_perception_path(setup):
    gpr = setup.gpr()
    for layer in gpr.layers:
        layer.controller.head.bias.data[Route.PERCEPTION] = 50
    with_image, text_only = setup.decode(gpr, [0, 2])
    assert (with_image.trace.routes == Route.PERCEPTION).all()
    assert (text_only.trace.routes != Route.PERCEPTION).all()


def test_vision_tokens_are_never_sampled(setup):
    backbone = setup.reader.backbone
    logits = backbone.logits(torch.randn(3, backbone.hidden_size))
    assert logits.softmax(-1)[:, backbone.banned_tokens].sum() == 0
    assert setup.model.config.image_token_id in backbone.banned_tokens


def test_control_tokens_in_a_question_stay_text(setup):
    backbone = setup.reader.backbone
    text = f"Is {backbone.family.image_token} or {backbone.tokenizer.eos_token} in the log?"
    ids, plain = (setup.reader.tokenizer.prompt(Message(t), {}).ids for t in (text, "Is it?"))
    assert setup.model.config.image_token_id not in ids
    assert ids.count(backbone.end_token) == plain.count(backbone.end_token)
    assert text in setup.reader.tokenizer.text(ids)


def test_a_prompt_that_is_too_long_or_a_broken_image_stays_with_its_row(setup):
    broken = Message("What is this?", (Picture("broken", lambda: b"not an image"),))
    too_long, unreadable, fine = setup.reader.read([Message("word " * 9000), broken, setup.messages[1]], setup.ask)
    assert (too_long.reason, unreadable.reason) == ("prompt too long", "not an image")
    assert not isinstance(fine, RowError)


def test_questions_about_one_image_share_its_keys_and_values(setup):
    first, second = setup.contexts[:2]
    assert first.segments[0] is second.segments[0]
    assert first.images[0] is second.images[0]
