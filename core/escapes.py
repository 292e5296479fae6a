"""Keeping text from files, servers and models from acting on the terminal that shows it."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def spell_controls(text: str, form: str = "\\x{:02x}") -> str:
    """Each control character but tab and newline is spelt out as its code, in the given `form`."""
    return _CONTROL.sub(lambda found: form.format(ord(found[0])), text)
