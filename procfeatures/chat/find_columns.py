"""Finds the columns that make up a conversation, and those that go with it, such as its tools."""

from __future__ import annotations

import re
from collections.abc import Collection

from procfeatures.chat.columns import ChatColumns, from_json
from procfeatures.chat.formats import COMPANIONS, FORMATS, OPTIONAL, REQUIRED, ChatFormat, Choice, Messages, format_of
from procfeatures.chat.loss_mask import LOSS_FLAGS, is_column_of_flags
from procfeatures.chat.messages import REASONING, is_json
from procfeatures.columns.features import innermost, is_string
from procfeatures.errors import ProcFeaturesError
from procfeatures.modalities.base import ColumnMapping

#: The start of an input's name whose column is only checked: the conversation must have its text already.
CHECKED = "checked_"

_SYSTEM_NAMES = ("system", "system_prompt", "systemprompt", "system_message", "system_instruction", "sys_prompt")
_INPUT_NAME = re.compile(r"input|question|query|problem|(context|passage|document)s?")
_REASONING_NAME = re.compile(r"reasoning|(\w+_)?(cot|thinking|thought|reasoning_(content|trace))")
# A column with one of these names holds a part of the conversation, even where no format has a place for it.
_CONTENT_NAME = re.compile(
    rf"{_INPUT_NAME.pattern}|(?!reasoning$)({_REASONING_NAME.pattern})|{'|'.join(_SYSTEM_NAMES)}"
    r"|instructions?|history|choices|options|(tool|function)_calls?"
)
_SETTING = re.compile(
    r"on|off|true|false|yes|no|none|auto|minimal|low|medium|high|(en|dis)abled|(no_?)?think", re.IGNORECASE
)


def known_arguments(chat: ChatColumns) -> set[str]:
    """Every key that `inputs=` may have for a conversation."""
    return {*REQUIRED, *OPTIONAL, *COMPANIONS, *chat.template.variables}


def choices_by_name(chat: ChatColumns) -> list[Choice]:
    """The choices if a column has a usual name for conversations, and otherwise none."""
    return choices(chat) if Messages().matches(chat) else []


def choices(chat: ChatColumns) -> list[Choice]:
    """Every way of making a conversation of these columns."""
    found: list[Choice] = []
    for each in FORMATS:
        if not (found and each.is_fallback):
            found += each.matches(chat)
    # Whole conversations may be the same data as a prompt and a completion beside them, or other data.
    if any("completion" in choice for choice in found):
        taken = {name for choice in found for name in choice.values()}
        found += [choice for choice in Messages().matches(chat) if choice["messages"] not in taken]
    return found


def check_arguments(chat: ChatColumns, arguments: Collection[str]) -> None:
    """Refuse an `inputs=` that mixes formats, or has half of one."""
    chosen = format_of(arguments)
    own = set() if chosen is None else {*chosen.columns, *chosen.optional_columns}
    given = set(REQUIRED) & set(arguments)
    if given and (given - own or "text" in arguments):
        forms = ", or ".join(dict.fromkeys(" and ".join(each.columns) for each in FORMATS))
        raise ProcFeaturesError(f"inputs= has {sorted(arguments)}. A dialogue is {forms}, and has no other text.")
    if stray := set(OPTIONAL) & set(arguments) - own - chat.template.variables:
        name = min(stray)
        takers = [" and ".join(each.columns) for each in FORMATS if name in each.optional_columns]
        raise ProcFeaturesError(f"The input {name!r} goes only with {', or '.join(takers)}.")


def with_companions(chat: ChatColumns, mapping: ColumnMapping) -> ColumnMapping:
    """Add the other columns that are part of the conversation, such as its tools and its system prompt."""
    chosen = format_of(mapping)
    assert chosen is not None
    mapping = {**mapping, **_companions(chat, chosen, _free(chat, mapping)), **mapping}
    if chosen.uses_template(mapping, chat.features):
        variables = filter(chat.template.takes_from_a_column, _free(chat, mapping))
        mapping |= {name: (name,) for name in variables if name not in (*REQUIRED, "text", *mapping)}
    unread = [name for name in _free(chat, mapping) if _CONTENT_NAME.fullmatch(name) and not _is_setting(chat, name)]
    return {**mapping, **{CHECKED + name: (name,) for name in unread}}


def _free(chat: ChatColumns, mapping: ColumnMapping) -> list[str]:
    taken = {name for columns in mapping.values() for name in columns}
    return [name for name in chat.features if name not in taken]


def _is_setting(chat: ChatColumns, name: str) -> bool:
    """Whether a column that is named like reasoning only says whether there is any."""
    if not _REASONING_NAME.fullmatch(name):
        return False
    values = [value for value in chat.values(name) if value != ""]
    return bool(values) and all(isinstance(each, (int, float)) or _SETTING.fullmatch(str(each)) for each in values)


def _companions(chat: ChatColumns, chosen: ChatFormat, free: list[str]) -> ColumnMapping:
    found: ColumnMapping = {name: (name,) for name in ("history", "chat_template_kwargs") if name in free}
    strings = [name for name in free if is_string(chat.features[name])]
    texts = [name for name in free if is_string(getattr(chat.features[name], "feature", chat.features[name]))]
    found["system"] = tuple(name for name in (*_SYSTEM_NAMES, "instructions") if name in free)[:1]
    found["input"] = tuple(
        name
        for name in texts
        if _INPUT_NAME.fullmatch(name) and (name == "input" or not chat.template.takes_from_a_column(name))
    )
    thoughts = [name for name in strings if _REASONING_NAME.fullmatch(name) and not _is_setting(chat, name)]
    found[REASONING] = tuple(thoughts[:1])
    tools = tuple(name for name in free if name == "tools" or _holds_tools(chat, name))
    flags = tuple(name for name in free if chat.labels and is_column_of_flags(name, chat.features[name]))
    found.update({"tools": tools, LOSS_FLAGS: flags})
    wanted = (*COMPANIONS, *chosen.optional_columns, LOSS_FLAGS)
    return {name: columns for name, columns in found.items() if columns and name in wanted}


def _holds_tools(chat: ChatColumns, name: str) -> bool:
    """Whether a column holds the schemas of tools. In one named "functions", any objects are taken for them."""
    item = innermost(chat.features[name])
    if not (is_string(item) or is_json(item) or isinstance(item, dict)):
        return False
    values = [value for value in chat.values(name) if value]
    if name == "functions":
        return all(str(value).lstrip("[ \n").startswith("{") for value in values)
    return any(map(_is_tools, values))


def _is_tools(value: object) -> bool:
    """A schema has a description or typed parameters, which tells it from a call of the tool."""
    for tool in value if isinstance(value, list) else [value]:
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            return False
        parameters = from_json(function.get("parameters") or function.get("input_schema"))
        is_typed = isinstance(parameters, dict) and "properties" in parameters
        if not is_typed and not {"description", "parameters"} <= function.keys():
            return False
    return True
