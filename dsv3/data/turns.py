"""Finds the text that a chat template adds for each of the assistant's turns.

The template is rendered up to the turn, with its generation prompt, and again with the turn. What
the second text adds is scored, after the first: as the model would be asked, and would answer.
Turns share a sequence for as long as each prompt continues the text before it. Where a template
rewrites an earlier turn, as by dropping its reasoning, a new sequence starts.
"""

import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, product
from typing import Any, NamedTuple

from dsv3.data.chat_template import Renderer, TemplateError
from dsv3.data.messages import Conversation
from dsv3.files import brief, file_error

OPEN, CLOSE = "<think>", "</think>"
# What is reported about conversations that are read all the same.
NOTES = {
    "split": "take several sequences, since the chat template rewrites earlier turns. Each turn "
    "is scored once, after the text that the model would be given for it",
    "reasoning": "have reasoning that the chat template leaves out, so it is not scored. To "
    'keep it, give those records "chat_template_kwargs": {"thinking": true}',
    "no reasoning": f"have a turn without reasoning, though the generation prompt ends in {OPEN}. "
    f"It is scored as the template writes it, without {OPEN}",
    "left out": "have tools, tool calls or messages that the chat template leaves out",
    "no end": "have a turn in which the chat template writes no end token, so the model is not "
    "taught to stop there",
    "opening": "open with a turn of the assistant's for which the chat template has no prompt. "
    "That turn is not scored",
}
_MISFIT = "misfit"  # Stands among the notes where another form of the messages may fit better.
_OPENED = re.compile(rf"{OPEN}\s*\Z")
_EMPTY_REASONING = re.compile(rf"(\s*{OPEN}\n?)?(\s*{CLOSE})")
_SWITCHES = "enable_thinking", "thinking"  # What templates call their switch for reasoning.


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # The characters that are scored.


class Turns:
    def __init__(self, render: Renderer, ends: list[str]) -> None:
        """`ends` holds the text of each token that ends a reply."""
        self.render, self.ends = render, ends
        self.closers: dict[str, str] = {}

    def sequences(self, conversation: Conversation) -> tuple[list[Rendered], set[str]]:
        """The texts to train on, and the keys of the `NOTES` that apply."""
        messages, variables, place = conversation
        results, errors = [], []
        for form in _forms(messages):
            try:
                results.append(self._sequences(form, variables))
            except TemplateError as error:
                errors.append(error)
                if not self.render.process:  # It passed a limit, and would again.
                    break
            if results and _MISFIT not in results[-1][1]:
                return results[-1]
        if results:
            return results[0][0], results[0][1] - {_MISFIT} | {"left out"}
        cause = f"the chat template in {self.render.template.path} failed ({errors[0]})."
        raise file_error(place, f"{cause} Change the record, or the template.")

    def _sequences(
        self, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> tuple[list[Rendered], set[str]]:
        found, notes, whole = list[Rendered](), set[str](), None
        for index, turn in enumerate(messages):
            if turn["role"] != "assistant" or not turn.get("weight", 1):
                continue
            try:
                prompt, reply = self._turn(messages[: index + 1], variables, notes)
            except TemplateError:
                asked = any(message["role"] == "user" for message in messages[:index])
                if asked or not self.render.process:
                    raise
                notes.add("opening")
                continue
            calls, content = turn.get("tool_calls"), turn["content"]
            nones = reply.count("None") - json.dumps(turn).count("None")  # Python's, printed.
            doubled = _opens_reasoning(turn) and reply.count(CLOSE) > content.count(CLOSE)
            nameless = calls and not self._names_calls(messages[: index + 1], variables)
            if (content is None and nones > 0) or doubled or nameless:
                notes.add(_MISFIT)
            if not _shows(reply, (turn["content"] or "").rpartition(CLOSE)[2]):
                notes.add("left out")
            reply += self._closer("tool" if calls else "user")
            if self.ends and not any(end in reply for end in self.ends):
                notes.add("no end")
            spans = found.pop().spans if found and prompt.startswith(found[-1].text) else []
            found.append(Rendered(prompt + reply, [*spans, (len(prompt), len(prompt + reply))]))
            whole = found[-1].text if index == len(messages) - 1 else None
        if whole is None:
            whole = self.render(messages, False, **variables)
        if len(found) > 1:
            notes.add("split")
        if any(not _shows(whole, text) for text in _given(messages, variables)):
            notes.add("left out")
        return found, notes

    def _turn(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], notes: set[str]
    ) -> tuple[str, str]:
        """The prompt for the last of `messages`, and the reply."""
        prompt = self.render(messages[:-1], True, **variables)
        whole = self.render(messages, False, **variables)
        reasoning = _reasoning(messages[-1])
        if not whole.startswith(prompt):  # The prompt may be for the other kind of answer.
            with suppress(TemplateError):
                switches = dict.fromkeys(_SWITCHES, bool(reasoning))
                other = self.render(messages[:-1], True, **switches | variables)
                prompt = other if whole.startswith(other) else prompt
        opening = opened[0] if (opened := _OPENED.search(prompt)) else ""
        stem = prompt.removesuffix(opening)
        added = self._added(stem, whole, messages, variables)
        if reasoning:
            asked = any(variables.get(switch) is True for switch in _SWITCHES)
            added = _with_reasoning(added, messages[-1], opening, asked)
            notes.update(["reasoning"] * (not _shows(added, reasoning)))
        if added.startswith(opening):
            return prompt, added[len(opening) :]
        if added.startswith(OPEN):  # It is spaced otherwise than in the prompt.
            return stem + OPEN, added[len(OPEN) :]
        notes.add("no reasoning")
        return stem, added

    def _added(
        self, prompt: str, whole: str, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """What `whole` has after its own version of `prompt`."""
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The turn has changed the text before it. It still starts after the last turn's header.
        before = self.render(messages[:-1], False, **variables)
        header = prompt[len(before) :] if prompt.startswith(before) else ""
        if header.strip() and prompt.count(header) == whole.count(header):
            return whole.rpartition(header)[2]
        same = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        raise TemplateError(
            f"its text for message {len(messages)} does not follow its generation prompt, so "
            f"what to score is unknown: after {brief(prompt[max(same - 30, 0) : same])} the "
            f"prompt has {brief(prompt[same:][:30])} and the turn {brief(whole[same:][:30])}"
        )

    def _names_calls(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> bool:
        """Whether the last turn's text names each tool that it calls, and not only by chance."""
        *earlier, turn = messages
        calls = copy.deepcopy(turn["tool_calls"])
        marks = [f"tool_number_{number}_of_the_turn" for number in range(len(calls))]
        for call, mark in zip(calls, marks, strict=True):
            function = call.get("function", call)
            if "id" in call:  # Kimi's templates write only the id, which holds the name.
                call["id"] = str(call["id"]).replace(function["name"], mark)
            function["name"] = mark
        try:
            text = self.render([*earlier, turn | {"tool_calls": calls}], False, **variables)
        except TemplateError:  # It looks each name up among the tools.
            return True
        return all(mark in text for mark in marks)

    def _closer(self, role: str) -> str:
        """The end token of a template that closes no turn, as GLM's: the next one's first token."""
        if role not in self.closers:
            self.closers[role], mark = "", "The reply."
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}]
            with suppress(TemplateError):
                if self.render(chat, False).endswith(mark):
                    longer = self.render([*chat, {"role": role, "content": "?"}], False)
                    ends = filter(longer.partition(mark)[2].startswith, self.ends)
                    self.closers[role] = next(ends, "")
        return self.closers[role]


def _forms(messages: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """The messages, and then their reasoning and calls in the other forms that templates take."""
    seen = []
    for form in messages, [_with_reasoning_apart(message) for message in messages]:
        ways = product((None, True, False), ("", None))
        respelt = ([_respelt(m, *way) if "tool_calls" in m else m for m in form] for way in ways)
        for spelt in chain([form], respelt):
            for each in spelt, _with_ids(spelt):
                if each not in seen:
                    seen.append(each)
                    yield each


def _opens_reasoning(message: dict[str, Any]) -> bool:
    content = message["content"] or ""
    return message["role"] == "assistant" and content.lstrip().startswith(OPEN) and CLOSE in content


def _with_reasoning_apart(message: dict[str, Any]) -> dict[str, Any]:
    if not _opens_reasoning(message):
        return message
    answer = message["content"].partition(CLOSE)[2].lstrip()
    return message | {"reasoning_content": _reasoning(message), "content": answer}


def _with_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Calls that have no id get Kimi's, and the results that follow them get the same."""
    found, numbers, waiting = [], count(), list[str]()
    for message in messages:
        if "tool_calls" in message:
            calls = [
                {"id": f"functions.{call.get('function', call)['name']}:{next(numbers)}"} | call
                for call in message["tool_calls"]
            ]
            message, waiting = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0)} | message
        found.append(message)
    return found


def _respelt(message: dict[str, Any], as_text: bool | None, blank: str | None) -> dict[str, Any]:
    calls = []
    for call in message["tool_calls"]:
        function = dict(call.get("function", call))
        if as_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        elif as_text is False and isinstance(function["arguments"], str):
            with suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
        calls.append({"type": "function"} | call | {"function": function})
    return message | {"content": message["content"] or blank, "tool_calls": calls}


def _reasoning(message: dict[str, Any]) -> str:
    before, closed, _ = (message["content"] or "").partition(CLOSE)
    inline = before.lstrip().removeprefix(OPEN).lstrip() if closed else ""
    return inline or message.get("reasoning_content", "").strip()


def _with_reasoning(added: str, message: dict[str, Any], opening: str, asked: bool) -> str:
    """Puts reasoning back where the prompt or the turn has a place for it, or the record asks.

    Some templates are made for prompts alone, and drop the reasoning of even the last turn.
    """
    reasoning, content = _reasoning(message), (message["content"] or "").strip()
    if CLOSE in content and content in added:  # Nothing was dropped.
        return added
    if (empty := _EMPTY_REASONING.match(added)) and (opening or empty[1]):
        return (opening or empty[1]) + reasoning.strip() + added[empty.start(2) :]
    if OPEN in added or CLOSE in added or not (opening or (asked and reasoning not in added)):
        return added
    opening = opening or f"{OPEN}\n"
    if CLOSE in content or not opening.endswith("\n"):
        return opening + reasoning + CLOSE + added
    return f"{opening}{reasoning}\n{CLOSE}\n\n{added}"


def _given(messages: list[dict[str, Any]], variables: dict[str, Any]) -> Iterator[str]:
    """Texts that the model should see: what the others say, and the names of the tools."""
    yield from (m["content"] for m in messages if m["role"] != "assistant" and m["content"])
    for tool in variables.get("tools") or ():
        if isinstance(tool, dict) and isinstance(function := tool.get("function", tool), dict):
            yield str(function.get("name", ""))


def _shows(whole: str, text: str) -> bool:
    text = text.strip()
    return text in whole or json.dumps(text, ensure_ascii=False)[1:-1] in whole
