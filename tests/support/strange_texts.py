"""Seeded texts on which tokenizers tend to disagree."""

import random
import string


def strange_texts(tokenizer, count, seed):
    choose = random.Random(seed)
    code_points = [*range(0xD800), *range(0xE000, 0x20000)]
    added = sorted(tokenizer.get_added_vocab())
    kinds = [
        lambda: choose.choice(string.printable),
        lambda: choose.choice([" ", " ", " ", "\n", "  ", "'s", "the", " The", "123", "é", "東京", "नमस्ते", "🦊"]),
        lambda: choose.choice("\u0301\u0308\u0600\u0d4e\u0e33\u200d\uff9e\xa8\xb4\x85\xa0\u3000\u2581\ufb01"),
        lambda: chr(choose.choice(code_points)),
        lambda: choose.choice(added)[: choose.choice([3, 99])],
    ]
    weights = [[4, 8, 0, 0, 1], [4, 8, 3, 1, 1]]
    return [
        "".join(kind() for kind in choose.choices(kinds, weights[row % 2], k=choose.randrange(30)))
        for row in range(count)
    ]
