"""Finding and filling in prompt templates."""

import string
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from pathlib import Path

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..core.errors import UsageError, first_line
from ..core.records import Message, Question

STUDENT_PROMPTS = ("think", "plain", "brief")

# Sandboxed, because a template can arrive inside somebody else's curriculum or checkpoint.
_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True)


def builtin_template(name: str) -> str:
    return files(__package__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


def read_template_file(path: Path, builtin_names: str) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"Save the prompt file {path} as UTF-8.") from error
    except FileNotFoundError as error:
        raise UsageError(f"No prompt at {path}. Give --prompt one of {builtin_names}, or a template file.") from error


@lru_cache(maxsize=16)
def _compile(template: str) -> Template:
    return _JINJA.from_string(template)


def render(template: str, **values: object) -> str:
    try:
        return _compile(template).render(**values).strip()
    except TemplateError as error:
        raise UsageError(
            f"Fix the prompt template: {first_line(error)}. Its variables are {', '.join(values)}."
        ) from error


def format_options(choices: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {choice}" for letter, choice in zip(string.ascii_uppercase, choices, strict=False))


def student_message(template: str, question: Question) -> Message:
    text = render(template, question=question.text, options=format_options(question.choices))
    return Message(text, question.pictures)


def resolve_student_prompt(prompt: str) -> str:
    """The template that `--prompt` means: a built-in name, a file, or the text itself."""
    if prompt in STUDENT_PROMPTS:
        return builtin_template(prompt)
    if len(prompt) < 256 and Path(prompt).expanduser().is_file():
        prompt = read_template_file(Path(prompt), ", ".join(STUDENT_PROMPTS))
    elif len(prompt.split()) < 2 and prompt.isascii() and "{{" not in prompt:
        raise UsageError(
            f"No prompt is called {prompt!r}. Give one of {', '.join(STUDENT_PROMPTS)}, a template file, "
            "or an instruction in quotes."
        )
    if "{question}" in prompt.replace("{{question}}", ""):
        raise UsageError("In a prompt template, write {{ question }} with double braces.")
    if "{{" not in prompt:  # A bare instruction follows the question.
        return builtin_template("plain") + "{% raw %}" + prompt.strip() + "{% endraw %}"
    shown = student_message(prompt, Question("\0question", ("",), ("\0option",))).text
    if "\0question" not in shown:
        raise UsageError("The prompt template never shows the question. Put {{ question }} in it.")
    if "\0option" not in shown:  # Or every multiple-choice row would be asked without its options.
        return '{% if options %}{% set question = question ~ "\\n" ~ options %}{% endif %}' + prompt
    return prompt
