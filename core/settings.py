"""Settings that travel from mining, through the curriculum, into the checkpoint, and the JSON files that hold them."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import GproError, first_line

Description = TypeVar("Description", bound=BaseModel)


class StrictModel(BaseModel):
    """Immutable, and a misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ImageFit(StrictModel):
    """How images are resized: to at most `max_pixels`, with sides that `multiple` divides, or to one square.

    With `fill`, small images are enlarged to the budget too.
    """

    max_pixels: int = Field(gt=0)
    multiple: int = Field(default=1, gt=0)
    square: bool = False
    fill: bool = Field(default=False, exclude_if=lambda fill: not fill)  # So that other fits keep their stored keys.

    def admits(self, other: "ImageFit") -> bool:
        """Whether a model with this rule can be shown images sized by `other`: only a pixel budget may differ."""
        return other == (self if self.square else self.model_copy(update={"max_pixels": other.max_pixels}))


class AskSettings(StrictModel):
    """How a model is asked. `prompt` is the template's own text, so it needs no file to come along."""

    prompt: str
    max_new_tokens: int = Field(gt=0)
    image_fit: ImageFit


def first_problem(error: ValidationError) -> str:
    """A validation error in one line."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    return f"{place}: {problem['msg']}" if place else problem["msg"]


def read_description(path: Path, model: type[Description], current_version: int) -> Description:
    try:
        content = json.loads(path.read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > current_version:
            raise GproError(f"{path.parent} is in format {version}, from a newer gpro-data. Upgrade gpro-data.")
        return model.model_validate(content)
    except ValidationError as error:
        raise GproError(f"{path} is damaged ({first_problem(error)}). Restore or remake it.") from error
    except ValueError as error:
        raise GproError(f"{path} is damaged ({first_line(error)}). Restore or remake it.") from error
