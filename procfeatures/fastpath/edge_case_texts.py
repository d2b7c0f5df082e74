"""Texts on which tokenizer implementations tend to disagree. Each encoder is tested on them before it is used."""

from collections.abc import Iterable
from itertools import product

_WORDS = (
    *(
        "a",
        "The",
        "I'm",
        "we'LL",
        "THEY'RE",
        "it\u2019s",
        "'s",
        "''ve",
        "x'd'",
        "7",
        "1234567",
        "3.14",
        "a1b2",
        "_x_",
        "...",
    ),
    *(
        "?!",
        "<",
        "</a>",
        "\\",
        "#$%",
        "\x00",
        "\x1c",
        "\x7f",
        "é",
        "e\u0301",
        "\u212b",
        "ǅ",
        "İ",
        "ß",
        "\u017f",
        "ﬁ",
        "①",
        "²",
        "٣",
    ),
    *(
        "Ⅷ",
        "東京",
        "한글",
        "\u1112\u1161",
        "ไทย",
        "नमस्ते",
        "עברית",
        "Привет",
        "🦊",
        "👩\u200d💻",
        "\ufe0f",
        "\ufeff",
        "\ufffd",
        "▁",
    ),
    *("Ġ", "\U0001d4d0", "\U0010ffff", "\ue000", "camelCaseWORD"),
)
_GAPS = ("", " ", "  ", "\n", "\n\n", " \n ", "\r\n", "\t", "\x0b", "\x85", "\xa0", "\u2028", "\u3000", "\u200b")
_MOST_ADDED = 300


def edge_case_texts(added_tokens: Iterable[str]) -> list[str]:
    """Each kind of word next to every other kind and to each kind of whitespace, plus texts with the added tokens."""
    texts = ["", *_GAPS, *(f"{gap}{word}{gap}{word}{gap}" for word, gap in product(_WORDS, _GAPS))]
    texts += [word.join(_WORDS) for word in _WORDS]
    texts += [unit * 700 for unit in ("a", " ", "\n", "1", "=", "ab", "東")]
    texts += ["".join(map(chr, range(start, start + 256))) for start in range(0, 0x600, 256)]
    for number, token in enumerate(added_tokens):
        texts.append(f"a{token} {token} b\n{token}\n{token[:-1]} {token.upper()}")
        if number < _MOST_ADDED:
            texts += [token, token * 2, f"  {token}  ", f"é{token}1"]
    return texts
