"""What teachers are called and what they cost, from the shipped file and the workspace's own."""

import math
import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from ..core.errors import UsageError, first_line
from ..core.settings import StrictModel, first_problem
from .chat import Json, PromptDetails, Usage
from .endpoints import Endpoint

BATCH_DISCOUNT = 0.5
CACHE_WRITE_SURCHARGE = 0.25


class Price(StrictModel):
    """Dollars per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached_input: float | None = Field(default=None, ge=0)
    tokens_per_patch: float = 1.2
    tokens_per_image: int = 0
    tokens_per_tile: int | None = None
    typical_output_tokens: int = 400
    parameters: dict[str, Any] = {}

    def image_tokens(self, width: int, height: int) -> int:
        """At detail "high"."""
        if self.tokens_per_tile is None:
            return math.ceil(min(math.ceil(width / 32) * math.ceil(height / 32), 2500) * self.tokens_per_patch)
        scale = min(1, 2048 / max(width, height), 768 / min(width, height))
        tiles = math.ceil(round(width * scale) / 512) * math.ceil(round(height * scale) / 512)
        return self.tokens_per_image + tiles * self.tokens_per_tile

    def dollars(self, input_tokens: float, output_tokens: float) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6

    def worst_case(self, input_tokens: int, output_tokens: int) -> float:
        return self.dollars((1 + CACHE_WRITE_SURCHARGE) * input_tokens, output_tokens)

    def charged(self, usage: Usage | None) -> float | None:
        """None if the reply does not say what it used."""
        if usage is None or usage.prompt_tokens is None or usage.completion_tokens is None:
            return None
        details = usage.prompt_tokens_details or PromptDetails()
        discount = 0 if self.cached_input is None else max(self.input - self.cached_input, 0)
        saved = (details.cached_tokens or 0) * discount
        written = CACHE_WRITE_SURCHARGE * (details.cache_write_tokens or 0)
        return self.dollars(usage.prompt_tokens + written, usage.completion_tokens) - saved / 1e6


class Catalogue(StrictModel):
    aliases: dict[str, str] = {}
    models: dict[str, Price] = {}

    def model_for(self, name: str, endpoint: Endpoint) -> str:
        """Aliases hold on OpenAI's own endpoint alone."""
        return self.aliases.get(name, name) if endpoint.hosts == "api.openai.com" else name

    def price_of(self, model: str) -> Price | None:
        """A dated snapshot costs what its model does."""
        return self.models.get(model) or self.models.get(re.sub(r"-\d{4}-\d\d-\d\d$", "", model))


class _Overrides(StrictModel):
    aliases: dict[str, str] = {}
    models: dict[str, dict[str, Any]] = {}


def read_catalogue(overrides: Path) -> Catalogue:
    """A field that `overrides` leaves out keeps its shipped value."""
    shipped = Catalogue.model_validate(tomllib.loads(files(__package__).joinpath("teachers.toml").read_text("utf-8")))
    if not overrides.is_file():
        return shipped
    try:
        own = _Overrides.model_validate(tomllib.loads(overrides.read_text(encoding="utf-8-sig")))
        changed = {model: dict(shipped.price_of(model) or {}) | fields for model, fields in own.models.items()}
        return Catalogue.model_validate({"aliases": shipped.aliases | own.aliases, "models": shipped.models | changed})
    except ValidationError as error:
        raise UsageError(f"Fix {overrides}: {first_problem(error)}.") from error
    except ValueError as error:
        raise UsageError(f"{overrides} is not TOML in UTF-8: {first_line(error)}.") from error


def steady_parameters(endpoint: Endpoint | None, price: Price | None) -> Json:
    """For a teacher's or a judge's request. Hosted models may keep requests, and refuse a temperature."""
    is_openai, parameters = bool(endpoint and endpoint.is_openai), price.parameters if price else {}
    greedy = {} if is_openai or parameters else {"temperature": 0}
    return greedy | ({"store": False} if is_openai or price else {}) | parameters


def dollars_text(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.1 or dollars == 0 else f"${dollars:.4f}"
