"""Checks a record that holds a conversation, and brings it into the form that templates expect.

A fault is a ValueError, to which the reader adds the file and the line.
"""

import json
from typing import Any, NamedTuple

from dsv3.errors import suggestion
from dsv3.files import brief

TURNS = ("messages", "conversations", "conversation")
COLUMNS = (*TURNS, "system", "tools", "chat_template_kwargs")
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "environment")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    variables: dict[str, Any]  # For the template: `tools`, and the record's own.
    place: str  # The file and the line, for messages.


def holds_conversation(record: dict[str, Any]) -> bool:
    return any(record.get(key) is not None for key in TURNS)


def parse_conversation(record: dict[str, Any], place: str) -> Conversation:
    if all(isinstance(record.get(key), list) for key in ("prompt", "completion")):
        context = [message | {"weight": 0} for message in _messages(record, "prompt")]
        messages = context + _messages(record, "completion")
    else:
        messages = _messages(record, next(key for key in TURNS if record.get(key) is not None))
    system = record.get("system")
    if system and isinstance(system, str) and not any(m["role"] == "system" for m in messages):
        messages.insert(0, {"role": "system", "content": system})
    given = _decoded(record.get("chat_template_kwargs") or {}, '"chat_template_kwargs"', dict)
    if taken := given.keys() & {"messages", "prompt", "add_generation_prompt", "self"}:
        raise ValueError(f'"chat_template_kwargs" can\'t set {min(taken)}. Remove it.')
    variables = {name: value for name, value in given.items() if value is not None}
    if tools := _decoded(record.get("tools") or variables.pop("tools", []), '"tools"', list):
        variables["tools"] = [_decoded(tool, 'each of "tools"', dict) for tool in tools]
    # A table's messages may hold what JSON can't, such as the time that each was sent.
    text = json.dumps([messages, variables], ensure_ascii=False, default=str, skipkeys=True)
    try:
        messages, variables = json.loads(text.encode())
    except UnicodeEncodeError as error:
        half = brief(error.object[error.start])
        raise ValueError(f"it holds {half}, which is half a character. Remove it.") from None
    return Conversation(messages, variables, place)


def _decoded(value: Any, what: str, kind: type) -> Any:
    """`value`, or the JSON in it: tables keep a column of varying shape as strings."""
    found, fault = value, ""
    if isinstance(value, str):
        try:
            found = json.loads(value)
        except (ValueError, RecursionError) as error:
            fault = f" As JSON it is not valid: {error}."
    if not isinstance(found, kind):
        name = "a list" if kind is list else "an object"
        raise ValueError(f"{what} must be {name}, not {brief(value)}.{fault}")
    return found


def _messages(record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    messages = []
    for number, message in enumerate(_decoded(record[key], f'"{key}"', list), 1):
        try:
            messages.append(_message(_decoded(message, "it", dict)))
        except ValueError as error:
            raise ValueError(f'in message {number} of "{key}", {error}') from None
    if not messages:
        raise ValueError(f'"{key}" is empty. Give it messages, or remove the record.')
    return messages


def _message(given: dict[str, Any]) -> dict[str, Any]:
    # A table gives every message the keys of all, and templates ask whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    for ours, sharegpt in ("role", "from"), ("content", "value"):
        if ours not in message and sharegpt in message:
            message[ours] = message.pop(sharegpt)
    if "role" not in message:
        raise ValueError(f'there is no "role". It has {brief(list(message))}.')
    named = str(message["role"]).strip().lower()
    if (role := _SHAREGPT_ROLES.get(named, named)) not in _ROLES:
        raise ValueError(
            f"the role {brief(message['role'])} is unknown. Use system, user, assistant or tool."
            + suggestion(named, _ROLES)
        )
    message["role"] = role
    if named == "function_call":
        message["tool_calls"] = _sharegpt_calls(message.pop("content", None))
    elif "function_call" in message and not message.get("tool_calls"):  # OpenAI's older form.
        message["tool_calls"] = _sharegpt_calls(message.pop("function_call"))
    if calls := _decoded(message.pop("tool_calls", None) or [], '"tool_calls"', list):
        message["tool_calls"] = [_call(call) for call in calls]
    for other in "reasoning", "thinking":
        if isinstance(message.get(other), str):
            message.setdefault("reasoning_content", message[other])
    if not isinstance(reasoning := message.get("reasoning_content", ""), str):
        raise ValueError(f'"reasoning_content" must be a string, not {brief(reasoning)}.')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'"weight" must be 0 or 1, not {brief(message["weight"])}.')
    if "content" not in message and not (calls or reasoning):
        raise ValueError(f'there is no "content". It has {brief(list(message))}.')
    content = message.get("content", None if calls else "")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return message | {"content": None if content is None else _text(content)}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def _text(content: Any) -> str:
    """A list of parts is joined, since many templates would print it as Python or drop it."""
    if isinstance(content, str):
        return content
    if not _is_parts(content):
        raise ValueError(f'"content" must be a string, not {brief(content)}.')
    for part in content:
        if not isinstance(part.get("text"), str):
            raise ValueError(f'a part of "content" is {brief(part)}, but only text can be read.')
    return "".join(part["text"] for part in content)


def _sharegpt_calls(value: Any) -> list[dict[str, Any]]:
    several = isinstance(value, list) or (isinstance(value, str) and value.lstrip()[:1] == "[")
    calls = _decoded(value, "a function_call", list) if several else [value]
    return [{"type": "function", "function": _decoded(c, "a function_call", dict)} for c in calls]


def _call(given: Any) -> dict[str, Any]:
    call = _decoded(given, 'each of "tool_calls"', dict)
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f'a tool call needs a "name", in "function". This one is {brief(call)}.')
    if function.get("arguments") is None:
        function["arguments"] = {}
    return call
