"""Split prose into sentences and clauses, and tell which of them assert something."""

import re

from .markup import plain

MAX_PASSAGE = 700
_MAX_SENTENCES = 40

# Words that offer another answer. "5 or more" and "greater than or equal to" offer none.
HEDGE = (
    r"\bor else\b|\bor\b(?! (?:more|less|fewer|equal|above|below|higher|lower|greater)\b)"
    r"|\b(?:maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may)(?: also)? be|can also be)\b"
    r"|或者?|还是|也可能是?"
)
HEDGES = re.compile(HEDGE, re.IGNORECASE)
NO_OPTION = r"\bnone of (?:the (?:above|options|choices|answers|given|listed|provided)|these|those)\b"
SENTENCE_END = re.compile(
    r"""(?!(?:(?<=[a-z,]\ No)|(?<=[a-z]\ no)|(?<=\(No))(?<!answer\ is\ [Nn]o)\.\ (?:[0-9]|of\b))  # route No. 14
        (?<!\b[AP])(?<!\b(?:Mr|Ms|Dr|St|Mt|vs|sq))(?<!\b(?:Mrs|Fig|e\.g|i\.e|U\.S|U\.K))(?<!\bProf)(?<!approx)
        \.[*"]{0,3}(?=\s|$|The\b)
      | (?<=\b[AP])\.(?!\ ?M\b)(?=\s|$) | (?<![0-9])!(?=\s|$) | \?(?=\s|$) | [。\n] | (?=</)""",
    re.VERBOSE,
)
_BARE_LABEL = re.compile(r"[-*#\s(]*(?:[A-J]|Step [0-9]+)\.")
_BULLET = re.compile(r"^(?: ?(?:[-*•]|#+|[0-9]{1,2}[.)](?= \D))(?: |$))+", re.MULTILINE)
_TAG = re.compile(r"</?[A-Za-z_]{3,20}>")
_CONTINUES = re.compile(rf"(?i)\W*(?:but )?(?:it )?(?:{HEDGE})")
_NOT_AN_ASSERTION = re.compile(
    r"""(?ix) \?\W*$
      | ^\W*(?: (?:to|in\ order\ to)\ (?:find|determine|solve|answer|calculate|identify|measure|check)\b
                (?!.*(?:=|\bwe\ (?:get|find|see)\b))
              | let(?:'s|\ us|\ me)\b | (?:first,\ )?(?:we|i)\ (?:need|will|must|have)\ to\b
              | (?:find|look|determine|compare|identify
                  | (?:count|read|add|subtract|multiply|divide)\ (?:the|all))\ (?!.*(?:=|:\ ))
              | i\ hope\b | please\b | sure\b | note\b | hint: | question: | choices:
              | (?:solution|explanation|reasoning|analysis|conclusion|summary|given|step\ [0-9]+)\W*$ )"""
)
REFUSAL = re.compile(
    r"""(?ix) \b(?:cannot|can't|can\ not|unable\ to|impossible\ to|not\ possible\ to|not\ able\ to)
            \ (?:\w+ly\ )?(?:be\ )?
            (?:determin|answer|help|see|tell|provid|calculat|solv|say|identif|process|find|assist)
      | \b(?:not\ enough|insufficient|not\ provide\ enough|not\ have\ enough)\ (?:information|data|context)
      | \bi(?:'m|\ am)\ not\ sure | \bi\ (?:do\ not|don't)\ know | 无法(?:确定|回答|判断|计算)"""
)
_OPENS_WITH_ANSWER = re.compile(r"(?i:yes|no|true|false),|\(?[A-J][.)] ")
_STATES = re.compile(r"(?i)\b(?:is|are|was|were|has|have|step)\b|[=为是]|: ")
_MAX_BARE_WORDS = 3
_CONSEQUENCE = re.compile(
    r"(?i)\b(?:so|therefore|thus|hence|giving|making|leaving|resulting in|for a total of"
    r"|which (?:means|gives|makes|simplifies|rounds))\b|所以|因此"
)
_ASIDE = re.compile(
    r"(?i)(?<=.)\b(?:because|since|while|whereas|although|followed by|compared (?:to|with)"
    r"|rather than|instead of|due to)\b"
    r"|, (?:as(?! in)|which|where|with|not|but not|and not|namely|including)\b|因为"
)
_LEADING_CONDITION = re.compile(
    r"(?i)(?:since|because|if|as|when|after|although|while|given"
    r"|based on|according to|looking at|out of|among|between)\b"
    r"(?:.*, (?=(?:the|it|there|we)\b)|.*?, (?=\D))"
)
_PREDICATE = re.compile(r"\b(?:should|must) be\b")


def split_sentences(text: str) -> list[str]:
    """The first and last sentences of a tidied text. One that begins "Or maybe" stays with the one before."""
    sentences: list[str] = []
    text = _BULLET.sub("", _TAG.sub("\n", text)) if "\n" in text else _TAG.sub("\n", text)
    start = 0
    for end in [*(match.end() for match in SENTENCE_END.finditer(text)), len(text)]:
        sentence = text[start:end].strip()
        if text[end : end + 1] == " " and _BARE_LABEL.fullmatch(sentence):
            continue
        start = end
        if sentences and _CONTINUES.match(sentence) and len(sentences[-1]) < MAX_PASSAGE:
            sentences[-1] = f"{sentences[-1].rstrip('.')}, {sentence}"
        elif any(character.isalnum() for character in sentence):
            sentences.append(sentence)
    if len(sentences) > _MAX_SENTENCES:
        del sentences[_MAX_SENTENCES // 4 : -_MAX_SENTENCES * 3 // 4]
    return [sentence[-MAX_PASSAGE:] for sentence in sentences]


def asserts(sentence: str) -> bool:
    """False for questions, plans and pleasantries."""
    return not _NOT_AN_ASSERTION.search(sentence)


def is_bare(sentence: str) -> bool:
    """Whether a sentence is an answer and no more, or opens with one: "12 cm", "No, he does not"."""
    text = plain(sentence)
    return bool(_OPENS_WITH_ANSWER.match(text)) or (len(text.split()) <= _MAX_BARE_WORDS and not _STATES.search(text))


def clauses(sentence: str, *, stated: bool) -> list[str]:
    """The parts of a plain sentence, starting with the likeliest to hold its answer.

    A stated answer comes first and is then explained; prose works towards its conclusion.
    """
    main, asides = [], []
    parts = _CONSEQUENCE.split(sentence)
    for part in parts if stated else parts[::-1]:
        part = part.strip(" ,")
        if condition := _LEADING_CONDITION.match(part):
            part = part[condition.end() :]
        subject, *predicates = _PREDICATE.split(part)
        if len(predicates) == 1 and not stated and _is_only_a_subject(subject):
            part = predicates[0]
        first, *rest = _ASIDE.split(part)
        main.append(first)
        asides += [aside for aside, marker in zip(rest, _ASIDE.findall(part), strict=True) if _explains(marker)]
    return [clause.strip(" ,") for clause in main + asides if clause.strip(" ,")]


def _is_only_a_subject(text: str) -> bool:
    """Whether the words before "should be" only say what is sought, as "the missing part" does."""
    return text.lower().startswith("the ") and not HEDGES.search(text)


def _explains(marker: str) -> bool:
    """Whether what follows may give the answer ("which is 5"), unlike a reason or a contrast."""
    return marker.lower() in (", which", ", with", ", namely")
