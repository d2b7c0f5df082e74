"""Locates each message's content in a rendered conversation by searching for it, which saves rendering it again."""

from procfeatures.chat.sentinels import Places
from procfeatures.chat.template import Conversation


def search_places(conversation: Conversation) -> Places | None:
    """None unless there is exactly one way in which the text has all the contents, unchanged and in order.

    There is exactly one if searching from the start and searching from the end find the same places.
    """
    pieces = []
    for index, message in enumerate(conversation.messages):
        own = [piece for text in conversation.texts(index) if (piece := text.strip())]
        if not own and message["role"] != "assistant":
            return None
        pieces += [(index, piece) for piece in own]
    text = conversation.text
    starts = []
    position = 0
    for _, piece in pieces:
        starts.append(text.find(piece, position))
        position = starts[-1] + len(piece)
        if starts[-1] < 0:
            return None
    found = Places({}, {})
    position = len(text)
    for (index, piece), start in zip(reversed(pieces), reversed(starts), strict=True):
        position = text.rfind(piece, start, position)
        if position != start:
            return None
        found.ends.setdefault(index, start + len(piece))
        if conversation.messages[index]["role"] != "assistant":
            found.starts[index] = start
    return found
