"""4-bit base weights, on bitsandbytes' CPU backend. See also test_export.py and test_sizing.py."""

import pytest
import torch
from transformers.integrations.finegrained_fp8 import FP8Linear

import gpro_data
from gpro_data.core.errors import GproError, UsageError
from gpro_data.core.layout import Layout
from gpro_data.core.records import Message
from gpro_data.models import catalog
from gpro_data.models.backbone.four_bit import skeleton, weight_bytes
from gpro_data.models.backbone.linears import decoder_linears, plain_linears
from gpro_data.models.backbone.lora import with_lora
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.catalog import resolve_model
from gpro_data.models.checkpoint import read_checkpoint_description
from gpro_data.models.generation import decode
from gpro_data.models.loader import ModelLoader
from support.datasets import digit_rows, write_jsonl
from support.tiny_models import tiny_qwen
from support.training import colour_questions, train, write_rows


@pytest.fixture
def four_bits(monkeypatch):
    monkeypatch.setenv("GPRO_BITS", "4")


def stored_bytes(model):
    scales = (weight.quant_state.absmax for weight in model.parameters() if hasattr(weight, "quant_state"))
    return sum(each.nbytes for each in (*model.parameters(), *scales))


def test_only_the_decoders_layers_are_packed_and_they_decode_as_in_generate(four_bits, float32, tmp_path):
    for part in tiny_qwen():
        part.save_pretrained(tmp_path)
    spec = resolve_model(tmp_path, Layout.at(None))
    policy = ModelLoader().load(spec)
    backbone, model = policy.backbone, policy.backbone.family.model
    packed = {name for name, linear in plain_linears(model).items() if linear.weight.dtype == torch.uint8}
    assert packed == set(decoder_linears(model)) and len(packed) == 4 * 7
    estimate = weight_bytes(skeleton(spec.location), torch.float32, four_bit=True)
    assert estimate == backbone.weight_bytes == pytest.approx(stored_bytes(model), rel=1e-3)
    adapted = with_lora(backbone, 2, vision=False).stack.layers[0].mlp.up_proj
    assert adapted.base_layer.quant_state is backbone.stack.layers[0].mlp.up_proj.quant_state

    (context,) = policy.reader.read([Message("Tell a story.")], spec.ask)
    (completion,) = decode(policy, [context], [0], temperature=0, max_new_tokens=8)
    prompt = torch.tensor([context.prompt.ids])
    generated = model.generate(prompt, max_new_tokens=8, suppress_tokens=backbone.banned_tokens)
    assert completion.tokens == generated[0, context.length :].tolist()


def test_a_checkpoint_learns_in_4_bits_and_stays_in_them(student, tmp_path, monkeypatch, query):
    rows = write_rows(tmp_path / "rows", student, colour_questions(8, 0), colour_questions(4, 1))
    settings = {"tune": "lora", "warm_start": {"epochs": 4, "gpr_epochs": 1, "decoder_learning_rate": 3e-3}}
    settings |= {"ppo": {"steps": 1}}
    with monkeypatch.context() as patch:
        patch.setenv("GPRO_BITS", "4")
        result = train(rows, **settings)
        with pytest.raises(UsageError, match="--tune full cannot"):
            train(rows, tune="full")
    assert result.warm_start[2]["loss"] < result.warm_start[0]["loss"] and result.ppo
    assert read_checkpoint_description(result.checkpoint).four_bit
    assert train(rows, **settings).checkpoint == result.checkpoint, "on a larger GPU it is still the same run"

    assert gpro_data.load(result.checkpoint).policy.backbone.four_bit
    data = write_jsonl(tmp_path / "test.jsonl", digit_rows(tmp_path, 3))
    gpro_data.evaluate(result.checkpoint, data=data)
    packed = f"SELECT model = '{student}', settings::TEXT LIKE '%in 4 bits%' FROM runs ORDER BY ALL"
    assert query(packed) == [(False, True), (True, False)], "it is compared with its base as that would be run"
    monkeypatch.setenv("GPRO_BITS", "16")
    gpro_data.evaluate(result.checkpoint, data=data)
    assert query(packed) == [(False, False), (False, True), (True, False)], (
        "answers in another precision are not reused"
    )


def test_without_bitsandbytes_the_error_says_what_to_install(four_bits, monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: None)
    with pytest.raises(GproError, match=r'pip install "\.\[4bit\]"'):
        resolve_model("qwen2.5-vl-7b", Layout.at(None))


def test_fp8_weights_are_refused_by_name():
    model, processor = tiny_qwen()
    for name, linear in decoder_linears(model).items():
        model.set_submodule(name, FP8Linear(linear.in_features, linear.out_features))
    with pytest.raises(GproError, match="FP8"):
        Backbone(model, processor)
