"""Reduce the many ways of typing the same thing (Unicode, Markdown, LaTeX) to one."""

import re
from functools import lru_cache

_CHARACTERS = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width ASCII
    | dict.fromkeys("−–‐‑﹣", "-")
    | dict.fromkeys("\u00a0\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u200b\ufeff\r", "")
    | dict.fromkeys("×·⋅∙", "*")
    | dict.fromkeys("÷⁄", "/")
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("“”", '"')
    | dict.fromkeys("º˚", "°")
    | {"，": ", ", "、": ", ", "—": " - ", "⩽": "≤", "⩾": "≥", "∶": ":", "℃": "°C", "℉": "°F"}
    | {"½": r"\frac{1}{2}", "⅓": r"\frac{1}{3}", "⅔": r"\frac{2}{3}", "¼": r"\frac{1}{4}"}
    | {"¾": r"\frac{3}{4}", "⅕": r"\frac{1}{5}", "⅛": r"\frac{1}{8}"}
    # What \frac and \boxed become in a file that did not escape its backslashes.
    | {"\f": r"\f", "\b": r"\b"}
)
_UNESCAPED_TAB = re.compile(r"\t(?=imes|ext\{|heta|frac)")
_SPECIAL_TOKEN = re.compile(r"</?s>|<\|\w{1,30}\|>|<end_of_\w{1,20}>|<image[ _]?\d*>")
_BLANKS = re.compile(r"[ \t]{2,}|\t")

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_FROM_SUPERSCRIPT = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_FROM_SUBSCRIPT = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")

_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf|bb)|operatorname|mbox|boxed|fbox|underline"
    r"|boldsymbol|bm) ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
)
_MAX_STYLE_NESTING = 4
_COMMAND = re.compile(r"\\([a-zA-Z]+)")
_COMMANDS = (
    dict.fromkeys(["left", "right", "big", "Big", "bigg", "displaystyle", "rm", "bf"], "")
    | dict.fromkeys(["quad", "qquad"], " ")
    | dict.fromkeys(["dfrac", "tfrac", "cfrac"], r"\frac")
    | dict.fromkeys(["times", "cdot", "ast"], "*")
    | dict.fromkeys(["le", "leq", "leqslant"], "≤")
    | dict.fromkeys(["ge", "geq", "geqslant"], "≥")
    | dict.fromkeys(["ne", "neq"], "≠")
    | dict.fromkeys(["circ", "degree"], "°")
    | dict.fromkeys(["emptyset", "varnothing"], "∅")
    | dict.fromkeys(["lvert", "rvert", "vert", "mid"], "|")
    | dict.fromkeys(["therefore", "Rightarrow", "implies"], ", so ")
    | {"lt": "<", "gt": ">", "div": "/", "pi": "π", "sqrt": "√", "infty": "∞", "approx": "≈", "pm": "±"}
    | {"cup": "∪", "in": "∈", "angle": "∠", "triangle": "△", "lor": " or ", "sim": "~", "prime": "'"}
    | {"alpha": "α", "beta": "β", "gamma": "γ", "theta": "θ", "lambda": "λ", "mu": "μ", "omega": "ω"}
    | {"phi": "φ", "varphi": "φ", "rho": "ρ", "sigma": "σ", "Delta": "Δ", "Omega": "Ω"}
    | {name: f" {name} " for name in ("sin", "cos", "tan", "cot", "sec", "csc", "ln", "lg", "log", "exp")}
    | {name: f" {name} " for name in ("arcsin", "arccos", "arctan")}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!|\{,\}|\\,) ?(?=\d{3}(?!\d))", ""),  # LaTeX thousands marks
        (r"(?<=[\d)])\*\*(?=\d)|(?<=\b[a-z])\*\*(?=\d)", "^"),
        (r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|(?<!\\)\\[()\[\]!]|\\?\$|\*\*+|__+|`", ""),
        (r"(?<!\\)\\[,;: ]|&(?==)|\s+", " "),
        (r"(?<![\w)}])\*(\w[^*]*)\*(?![\w(\\])", r"\1"),  # Markdown italics
        (r"\\(?=[%#])", ""),
        (r" ?\^ ?(?:\{ ?° ?\}|°)", "°"),
        (r"(?<![A-Za-z])sqrt", "√"),
        (r"(?<![A-Za-z])pi(?![A-Za-z])", "π"),
        (r"(?<=\d) : (?=\d)", ":"),
        (r"<=", "≤"),
        (r">=", "≥"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\frac ?(\d)(?=\{)", r"\\frac{\1}"),
        (r"(?<![\d./^])(\d+) (\d+)/(\d+)(?![\d/])", r"\1\\frac{\2}{\3}"),  # mixed number
        (r"(?<=\d)\{([a-z ]{3,})\}", r" \1"),  # a unit whose \text was lost
        (r"(?<=π)\{([a-z ]{3,})\}", r" \1"),
        (r"(?<![^\W_]) ?~|~(?=[A-Za-z])", " "),
        (r"(?i)(?<=\d) ?([ap])\.? ?m\b(?:\.(?!$))?", r" \1m"),
        (r"  +", " "),
    ]
]


def tidy(text: str) -> str:
    """Normalise characters and drop chat tokens. Lines and markup stay, for finding the answer."""
    text = _UNESCAPED_TAB.sub(r"\\t", text.translate(_CHARACTERS))
    return _BLANKS.sub(" ", _SPECIAL_TOKEN.sub("", text)).strip()


@lru_cache(maxsize=1024)  # every option asks about the same passage
def plain(text: str) -> str:
    """A short tidied passage on one line, without styling, maths delimiters or closing punctuation."""
    if "\\" in text:
        for _ in range(_MAX_STYLE_NESTING):
            text, unwrapped = _STYLED.subn(r" \1", text)
            if not unwrapped:
                break
        text = _COMMAND.sub(lambda command: _COMMANDS.get(command[1], command[0]), text)
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(lambda run: f"^{{{run[0].translate(_FROM_SUPERSCRIPT)}}}", text)
        text = _SUBSCRIPTS.sub(lambda run: f"_{run[0].translate(_FROM_SUBSCRIPT)}", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.lstrip(' :"*').rstrip(' .。,;:"*')
