"""Applies a model's chat template, and keeps in the count whatever the template would drop."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from oomcast.common import debug
from oomcast.common.messages.text import Text, text
from oomcast.recipes.scan.protocol import Message, RowError, Tool

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

Content = str | list[dict[str, str]]  # a message's text, or its parts

_MARK = "oomcastmark"
_USUAL = ("system", "user", "assistant")
_QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "b"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _MARK, "arguments": {}}}
_TOOL = {"name": _MARK, "description": "a", "parameters": {"type": "object", "properties": {}}}
# A conversation for each feature, which shows the mark only if the template renders that feature.
_PROBES: dict[str, tuple[list[Message], list[Tool] | None]] = {
    "system": ([{"role": "system", "content": _MARK}, _QUESTION, _ANSWER], None),
    "tool_calls": ([_QUESTION, {**_ANSWER, "tool_calls": [_CALL]}], None),
    "tools": ([_QUESTION, _ANSWER], [{"type": "function", "function": _TOOL}]),
}


class Template:
    """A model's chat template, with what probing has shown that it cannot render."""

    def __init__(
        self, owner: PreTrainedTokenizerBase | ProcessorMixin, assume: Callable[[Text], None]
    ) -> None:
        """Probe the chat template of `owner`, which is a tokenizer or a processor.

        A processor's template wants each message's content as a list of parts. `assume` is called
        with each assumption that rendering has to make.
        """
        self._owner, self._assume = owner, assume
        self._wants_parts = hasattr(owner, "tokenizer")
        self.exists = bool(getattr(owner, "chat_template", None))
        self._lacks = {name for name, probe in _PROBES.items() if not self._shows(*probe)}
        self._shows_role = functools.lru_cache(256)(self._probe_role)

    def _probe_role(self, role: str) -> bool:
        return self._shows([_QUESTION, _ANSWER, {"role": role, "content": _MARK}, _ANSWER], None)

    def _shows(self, chat: list[Message], tools: list[Tool] | None) -> bool:
        try:
            return _MARK in self._apply([chat], tools)[0]
        except Exception as error:  # templates refuse by raising anything
            debug.caught("probing what the chat template supports", error)
            return False

    def render(self, chats: list[list[Message]], tools: list[Tool] | None = None) -> list[str]:
        """Render each conversation as text. Raises `RowError` if the template refuses one."""
        if not self.exists:
            self._assume(text("scan.no_template"))
        chats = [self._adapt(chat, tools) for chat in chats]
        try:
            return self._apply(chats, None if "tools" in self._lacks else tools)
        except ImportError:
            raise
        except Exception as error:
            raise RowError(text("scan.template_refused", reason=str(error)[:200])) from error

    def _apply(self, chats: list[list[Message]], tools: list[Tool] | None) -> list[str]:
        if not self.exists:
            return ["\n".join(self._flat(m["content"]) for m in chat) for chat in chats]
        shape = _as_parts if self._wants_parts else self._flat
        if self._wants_parts or any(not isinstance(chat[0]["content"], str) for chat in chats):
            chats = [[{**m, "content": shape(m["content"])} for m in chat] for chat in chats]
        options = {"tools": tools} if tools else {}
        apply = self._owner.apply_chat_template
        rendered = apply(chats, tokenize=False, **options) if len(chats) > 1 else None
        if isinstance(rendered, list):  # transformers before 4.41 renders one at a time
            return rendered
        return [apply(chat, tokenize=False, **options) for chat in chats]

    def _flat(self, content: Content) -> str:
        if isinstance(content, str):
            return content
        return "".join(
            part["text"]
            if part["type"] == "text"
            else str(getattr(self._owner, f"{part['type']}_token", f"<{part['type']}>"))
            for part in content
        )

    def _adapt(self, chat: list[Message], tools: list[Tool] | None) -> list[Message]:
        """Move tools, system prompts and roles that the template lacks into ordinary turns.

        Training frameworks do the same, so these parts do take tokens.
        """
        if tools and self._lacking("tools"):
            first = chat[0] if chat[0]["role"] == "system" else {"role": "system", "content": ""}
            rest = chat[1:] if first is chat[0] else chat
            chat = [_joined(first, first["content"], _json(tools)), *rest]
        if chat[0]["role"] == "system" and len(chat) > 1 and self._lacking("system"):
            chat = [_joined(chat[1], chat[0]["content"], chat[1]["content"]), *chat[2:]]
        if any(m["role"] not in _USUAL or "tool_calls" in m for m in chat):
            chat = [self._adapt_turn(message) for message in chat]
        return chat

    def _adapt_turn(self, message: Message) -> Message:
        if message["role"] not in _USUAL and not self._shows_role(message["role"]):
            if self.exists:
                self._assume(text("scan.template_lacks", feature=message["role"][:40]))
            return {**message, "role": "user"}
        if message.get("tool_calls") and self._lacking("tool_calls"):
            plain = {"role": message["role"]}
            return _joined(plain, message["content"], _json(message["tool_calls"]))
        return message

    def _lacking(self, feature: str) -> bool:
        if feature in self._lacks and self.exists:
            self._assume(text("scan.template_lacks", feature=feature))
        return feature in self._lacks


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_parts(content: Content) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(message: Message, first: Content, second: Content) -> Message:
    if isinstance(first, str) and isinstance(second, str):
        return {**message, "content": f"{first}\n\n{second}" if first else second}
    return {**message, "content": _as_parts(first) + _as_parts(second)}
