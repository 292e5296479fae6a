"""`gpro_data.load`: a checkpoint or base model, ready to be asked."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from ..core.errors import GproError, RowError, UsageError
from ..core.hashing import derive_seed
from ..core.layout import Layout, PathLike
from ..core.records import Picture, Question, Reply, Route
from ..core.settings import AskSettings
from ..data.images.pixels import decode_image, pixel_digest
from ..prompts.templates import student_message
from .catalog import resolve_model
from .devices import is_out_of_memory
from .generation import Completion, decode
from .loader import ModelLoader
from .policy import Policy

ImageLike = PathLike | bytes | Image.Image


def picture_from(image: ImageLike) -> Picture:
    if isinstance(image, Image.Image):
        image = image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image  # PNG has neither.
        image.save(encoded := io.BytesIO(), "PNG", compress_level=1, exif=image.getexif())
        image = encoded.getvalue()
    content = image if isinstance(image, bytes) else Path(image).expanduser().read_bytes()
    return Picture(pixel_digest(decode_image(content)), lambda: content)


def reply_of(policy: Policy, completion: Completion) -> Reply:
    tokenizer, trace = policy.reader.tokenizer, completion.trace
    return Reply(
        text=tokenizer.text(completion.tokens),
        finish_reason="length" if completion.truncated else "stop",
        tokens=len(completion.tokens),
        route_counts=tuple(trace.routes.flatten().bincount(minlength=len(Route)).tolist()) if trace else None,
        pieces=tuple(tokenizer.pieces(completion.tokens)) if trace else None,
        routes=tuple("".join(map(str, token)) for token in trace.routes.tolist()) if trace else None,
    )


@dataclass(frozen=True)
class Assistant:
    """`settings` are the prompt, pixel budget and token cap that it was trained with."""

    name: str
    policy: Policy
    settings: AskSettings

    def ask(
        self,
        question: str,
        images: ImageLike | Sequence[ImageLike] = (),
        *,
        choices: Sequence[str] = (),
        temperature: float = 0,
        seed: int = 0,
    ) -> Reply:
        """The question goes into the model's own prompt. The same call gives the same reply."""
        if not question.strip() or temperature < 0:
            raise UsageError("Give a question, and a temperature of at least 0.")
        several = isinstance(images, Sequence) and not isinstance(images, str | bytes)
        pictures = tuple(map(picture_from, images if several else [images]))  # type: ignore[arg-type]
        asked = Question(question, (), tuple(choices), pictures)
        seeds, cap = [derive_seed(seed, asked.input_id, 0)], self.settings.max_new_tokens
        try:
            (context,) = self.policy.reader.read([student_message(self.settings.prompt, asked)], self.settings)
            if isinstance(context, RowError):
                raise context
            (completion,) = decode(self.policy, [context], seeds, temperature=temperature, max_new_tokens=cap)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GproError("Out of memory. Give fewer images, or free the device.") from error
        return reply_of(self.policy, completion)


def load(
    model: PathLike,
    *,
    base: PathLike | None = None,
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    slow_paths: bool | None = None,
    workspace: PathLike | None = None,
) -> Assistant:
    """Open a checkpoint's folder or hub id, `latest`, or a base model. No pickled code is run.

    `base` is where a checkpoint's base model is, if that is a folder which this machine has not met yet.
    `slow_paths` switches its GPR modules on or off. By default they are as they scored best in training.
    """
    spec = resolve_model(model, Layout.at(workspace), base=base).with_slow_paths(slow_paths)
    spec = replace(spec, feature_folder=None)  # What people ask about is not kept.
    settings = spec.asked(prompt, max_new_tokens)
    return Assistant(spec.name, ModelLoader().load(spec), settings)
