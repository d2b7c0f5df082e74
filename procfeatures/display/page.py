"""The `Page` that `show` returns, and its blocks. Each renders as text for a terminal and as HTML."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path

import PIL.Image

from procfeatures.options import Folder

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would act on these.
_STYLE = """<style>
.procfeatures { font: 14px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; padding: 4px 16px 12px }
.procfeatures h3 { font-size: 14px; margin: 12px 0 6px; padding-top: 8px; border-top: 1px solid #d5dae1 }
.procfeatures p, .procfeatures figcaption { margin: 2px 0; color: #556070; font-size: 12px }
.procfeatures figure { display: inline-block; vertical-align: top; margin: 0 16px 6px 0; max-width: 100% }
.procfeatures img { margin: 0 4px 4px 0; max-width: 100%; vertical-align: top }
.procfeatures pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 2px 0 8px; font: 13px/1.7 monospace }
.procfeatures pre span { background: #eef0f3; color: #556070; margin-right: 1px }
.procfeatures pre .loss { background: #b6f0c6; color: #06301a; border-bottom: 2px solid #1a7f42 }
.procfeatures hr { border: 0; border-top: 2px dashed #d9480f; margin: 4px 0 }
</style>"""


@dataclass(frozen=True)
class Piece:
    """A token, or the tokens that make one character."""

    text: str
    has_loss: bool = False
    #: The token's class, or how often it repeats.
    remark: str = ""
    starts_document: bool = False


@dataclass(frozen=True)
class Passage:
    caption: str
    pieces: Sequence[Piece]

    def text(self) -> str:
        parts = []
        for number, (has_loss, run) in enumerate(self._runs()):
            words = "".join(piece.text + (f"{{{piece.remark}}}" if piece.remark else "") for piece in run)
            if number and run[0].starts_document:
                parts.append("\n--- next document ---\n")
            parts.append(f"⟦{words}⟧" if has_loss else words)
        return f"{self.caption}\n" + "\n".join(f"  {line}" for line in "".join(parts).split("\n"))

    def html(self) -> str:
        parts = []
        for piece in self.pieces:
            kind = ' class="loss"' if piece.has_loss else ""
            words = escape(piece.text).replace("\n", "↵\n")
            remark = f"<sub>{escape(piece.remark)}</sub>" if piece.remark else ""
            if piece.starts_document:
                parts.append("<hr>")
            parts.append(f"<span{kind}>{words}{remark}</span>")
        return f"<p>{escape(self.caption)}</p><pre>{''.join(parts)}</pre>"

    def _runs(self) -> list[tuple[bool, list[Piece]]]:
        """Group consecutive pieces of one document by whether they carry loss."""
        documents: list[list[Piece]] = [[]]
        for piece in self.pieces:
            if piece.starts_document:
                documents.append([])
            documents[-1].append(piece)
        return [(key, list(run)) for each in documents for key, run in groupby(each, lambda piece: piece.has_loss)]


@dataclass(frozen=True)
class Figure:
    """Images with a caption. Without images, it is just a line of text."""

    caption: str
    images: Sequence[PIL.Image.Image] = ()

    def text(self) -> str:
        return self.caption

    def html(self) -> str:
        if not self.images:
            return f"<p>{escape(self.caption)}</p>"
        images = "".join(f'<img alt="" src="data:image/png;base64,{_png(image)}">' for image in self.images)
        return f"<figure>{images}<figcaption>{escape(self.caption)}</figcaption></figure>"


Block = Passage | Figure


@dataclass(frozen=True, repr=False)
class Page:
    """Print it, let a notebook show it, or `save` it."""

    #: Each row's title and blocks.
    rows: Sequence[tuple[str, Sequence[Block]]]

    def __repr__(self) -> str:
        blocks = ["\n".join([title, *(each.text() for each in blocks)]) for title, blocks in self.rows]
        return _CONTROL.sub(lambda match: repr(match[0])[1:-1], "\n\n".join(blocks))

    def _repr_html_(self) -> str:
        blocks = [f"<h3>{escape(title)}</h3>" + "".join(each.html() for each in shown) for title, shown in self.rows]
        return f'{_STYLE}<div class="procfeatures">{"".join(blocks)}</div>'

    def save(self, path: Folder) -> None:
        """Write one HTML page, which needs no other file."""
        head = '<!doctype html><meta charset="utf-8"><title>What the model will get</title>'
        Path(path).write_text(head + self._repr_html_(), encoding="utf-8")


def _png(image: PIL.Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
