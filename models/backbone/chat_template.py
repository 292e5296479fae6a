"""A model's chat template, always with its own thinking mode off: the prompt says whether to think."""

from collections.abc import Mapping, Sequence
from typing import Any

TEXT_SLOT = "\0"
THINKING_SWITCH = "enable_thinking"


def template_options(processor: Any) -> dict[str, bool]:
    return {THINKING_SWITCH: False} if THINKING_SWITCH in str(processor.chat_template) else {}


def render_chat(processor: Any, turns: Sequence[Mapping[str, Any]], *, prompt: bool = True) -> str:
    """With `prompt`, it ends where the response begins."""
    options = template_options(processor)
    return str(processor.apply_chat_template(turns, add_generation_prompt=prompt, tokenize=False, **options))
