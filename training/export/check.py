"""Opening an export with stock transformers, and comparing it with gpro-data's own model.

Answers alone cannot do that. In bfloat16, two right programs part at a near-tie, and a wrong merge often keeps the
answers. So the weights are compared to within one rounding, the prompts exactly, and the answers up to a near-tie.
"""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from PIL import Image
from torch import Tensor

from ...core.console import Progress
from ...core.errors import GproError, RowError
from ...core.records import Message, Picture, Question
from ...core.settings import AskSettings
from ...data.charts import draw_chart, invent_charts
from ...data.images.pixels import decode_image, image_to_share, prepare_image
from ...models.assistant import picture_from
from ...models.backbone.four_bit import keep_layout, unpacked
from ...models.backbone.model import Backbone
from ...models.devices import free_bytes
from ...models.generation import decode
from ...models.policy import Policy
from ...prompts.templates import student_message
from .files import adapters_of, merged_weight, write_json

CHECK_FOLDER = "check"
VALIDATION_ROWS = 4
# In logits. One step of bfloat16 is 0.25 for a logit above 32, and the errors of all layers add to that.
NEAR_TIE = 1.0
_CHART_SIZES = ((640, 400), (330, 470))  # Not square, so that they are resized.
_WEIGHT_ROWS = 4
_ROUNDING = torch.finfo(torch.bfloat16).eps
# Qwen's processor refuses a narrow strip, or gives it more than the pixel budget.
_WIDEST_SHAPE = 4


@dataclass(frozen=True)
class CheckedAnswer:
    """`generated` questions are about charts that gpro-data drew. The others are validation rows."""

    prompt: str
    generated: bool
    answer: str  # By stock transformers, from the export.
    our_answer: str
    same: bool


@dataclass(frozen=True)
class _Row:
    message: Message
    generated: bool
    prompt_tokens: list[int]
    tokens: list[int]


@dataclass(frozen=True)
class Reference:
    """What the export must reproduce. It holds no model, because two might not fit in memory."""

    rows: list[_Row]
    weights: dict[str, tuple[Tensor, Tensor]]  # The first rows of each, and how far rounding can move them.
    device: torch.device
    dtype: torch.dtype
    four_bit: bool
    echoes_prompt: bool  # An encoder-decoder's `generate` does not.


def take_reference(policy: Policy, ask: AskSettings, validation: Iterable[Question]) -> Reference:
    backbone, rows = policy.backbone, []
    messages = (student_message(ask.prompt, question) for question in validation)
    own = list(islice((message for message in messages if _is_comparable(message, backbone)), VALIDATION_ROWS))
    charts = [student_message(ask.prompt, question) for question in _chart_questions()]
    with Progress("Answering with gpro-data", len(own) + len(charts)) as progress:
        for asked in (*own, *charts):
            message = _shrunk(asked, ask) if backbone.is_stock else asked
            (context,) = policy.reader.read([message], ask)
            if not isinstance(context, RowError):
                (completion,) = decode(policy, [context], [0], temperature=0, max_new_tokens=ask.max_new_tokens)
                rows.append(_Row(message, asked in charts, context.prompt.ids, completion.tokens))
            elif asked in charts:
                raise context
            progress.advance()
    echoes_prompt = not backbone.family.model.config.is_encoder_decoder
    return Reference(rows, _sample_weights(backbone), backbone.device, backbone.dtype, backbone.four_bit, echoes_prompt)


def _shrunk(message: Message, ask: AskSettings) -> Message:
    """A stock model's processor knows nothing of the pixel budget."""
    return replace(message, pictures=tuple(picture_from(prepare_image(p, ask.image_fit)) for p in message.pictures))


def _chart_questions() -> list[Question]:
    questions = []
    for size, (chart, asked) in zip(_CHART_SIZES, invent_charts(len(_CHART_SIZES), seed=0), strict=True):
        draw_chart(chart, drawn := io.BytesIO())
        picture = picture_from(Image.open(drawn).convert("RGB").resize(size))
        questions.append(Question(asked[0].question, (asked[0].answer,), pictures=(picture,)))
    return questions


def _is_comparable(message: Message, backbone: Backbone) -> bool:
    """Stock processors read a control token in a question as that token, and gpro-data reads it as text."""
    texts = [part for part in message.parts() if isinstance(part, str)]
    control = (token.content for token in backbone.tokenizer.added_tokens_decoder.values() if token.special)
    if any(token in text for token in control for text in texts):
        return False
    sizes = (decode_image(picture.read()).size for picture in message.pictures)
    return all(max(size) <= _WIDEST_SHAPE * min(size) for size in sizes)


@torch.no_grad()
def _sample_weights(backbone: Backbone) -> dict[str, tuple[Tensor, Tensor]]:
    adapters, samples = adapters_of(backbone), {}
    for name, whole in backbone.family.model.named_parameters():
        weight = expected = _first_rows(whole)
        if adapter := adapters.get(name.removesuffix(".weight")):
            expected = merged_weight(weight, adapter[0], adapter[1][:_WEIGHT_ROWS])
        samples[name] = expected, _ROUNDING * (weight.abs() + expected.abs()) + 1e-6
    return samples


def _first_rows(weight: Tensor) -> Tensor:
    values: Tensor = torch.atleast_1d(unpacked(weight))
    return values[:_WEIGHT_ROWS].to("cpu", torch.float32, copy=True)


def _loaded_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The first rows of each weight, with what PEFT's adapter adds to it."""
    for path, module in model.named_modules():
        adapter = model.get_submodule(path.removesuffix(".base_layer")) if path.endswith(".base_layer") else None
        with align_module_device(module):  # It may have been left off the GPU.
            for name, weight in module.named_parameters(path.removesuffix(".base_layer"), recurse=False):
                rows = _first_rows(weight)
                if adapter is not None and weight is module.weight:
                    rows += _first_rows(adapter.get_delta_weight("default"))
                yield name, rows


@torch.no_grad()
def check_export(
    folder: Path, base: Path | None, quantization: dict[str, Any] | None, reference: Reference
) -> list[CheckedAnswer]:
    """Raise if it differs, and otherwise save the answers that anyone may see. An adapter needs its `base`."""
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    options: dict[str, Any] = {"device_map": reference.device}
    if quantization is not None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization)
    elif reference.four_bit and base is None and reference.device.type == "cuda":  # Merged, it may no longer fit.
        room = {reference.device.index: free_bytes(reference.device) * 4 // 5, "cpu": free_bytes(torch.device("cpu"))}
        options = {"device_map": "auto", "max_memory": room}
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
        base or folder, dtype=reference.dtype, trust_remote_code=False, **options
    )
    keep_layout(model)
    if base is not None:
        from peft import PeftModel

        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        model = PeftModel.from_pretrained(model, folder)

    answers, gaps = [], []
    with Progress("Answering with transformers", len(reference.rows)) as progress:
        for row in reference.rows:
            tokens, gap = _generate(model, processor, row)
            texts = (processor.decode(each, skip_special_tokens=True).strip() for each in (tokens, row.tokens))
            answers.append(
                CheckedAnswer(row.message.text, row.generated, next(texts), next(texts), tokens == row.tokens)
            )
            gaps.append(gap)
            progress.advance()

    loaded = dict(_loaded_weights(model if base is None else model.get_base_model()))
    for name, (expected, rounding) in reference.weights.items():
        if not ((loaded[name] - expected).abs() <= rounding).all():
            raise _mismatch(f"its weight {name} is not the checkpoint's")
    # Rounding now and then moves one token by more than a near-tie, but not the tokens of several answers.
    if math.inf in gaps or sum(gap > NEAR_TIE for gap in gaps) > 1:
        raise _mismatch("its answers differ from the checkpoint's by more than rounding explains")
    _save(folder / CHECK_FOLDER, reference, answers)
    return answers


def _generate(model: Any, processor: Any, row: _Row) -> tuple[list[int], float]:
    """The tokens, and by how much the first that is not ours was preferred. That is infinite if only one stopped."""
    content = [
        {"type": "image", "image": decode_image(part.read())}
        if isinstance(part, Picture)
        else {"type": "text", "text": part}
        for part in row.message.parts()
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device, model.dtype)
    if (prompt := inputs["input_ids"][0].tolist()) != row.prompt_tokens:
        raise _mismatch(
            f"it writes a prompt differently ({len(prompt)} tokens, and {len(row.prompt_tokens)} in training)"
        )
    output = model.generate(**inputs, output_logits=True, return_dict_in_generate=True)
    tokens: list[int] = output.sequences[0, -len(output.logits) :].tolist()
    for logits, token, ours in zip(output.logits, tokens, row.tokens, strict=False):
        if token != ours:
            return tokens, abs(float(logits[0, token] - logits[0, ours]))
    return tokens, 0 if tokens == row.tokens else math.inf


def _mismatch(how: str) -> GproError:
    return GproError(
        f"Nothing was exported: in transformers {transformers.__version__}, {how}. The checkpoint is unchanged, and "
        "`gpro-data serve` can run it. Please report this."
    )


def _save(folder: Path, reference: Reference, answers: Sequence[CheckedAnswer]) -> None:
    """Only the generated charts: an export is made to be shared, and validation rows are the user's data."""
    folder.mkdir()
    saved: list[dict[str, Any]] = []
    for row, checked in zip(reference.rows, answers, strict=True):
        if row.generated:
            image = f"chart-{len(saved) + 1}.png"
            (folder / image).write_bytes(image_to_share(row.message.pictures[0]))
            content = [
                {"type": "image", "path": f"{CHECK_FOLDER}/{image}"}
                if isinstance(part, Picture)
                else {"type": "text", "text": part}
                for part in row.message.parts()
            ]
            saved.append({"content": content, "answer": checked.answer})
    setting = {"dtype": str(reference.dtype).removeprefix("torch."), "device": reference.device.type}
    write_json(folder / "answers.json", setting | {"transformers": transformers.__version__, "rows": saved})
