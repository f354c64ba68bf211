"""Turns a row of any common layout into what the tokenizer is given."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.scan.result import Layout
from oomcast.recipes.scan.protocol import Media, Message, RowError, Sample, Tool

# Each field, and the names that LLaMA-Factory, ms-swift, TRL, axolotl and Dolly give its column.
FIELDS = {
    "messages": ("messages", "conversations", "conversation", "dialog"),
    "instruction": ("instruction", "prompt", "query", "question", "problem"),
    "input": ("input", "context"),
    "output": ("output", "response", "completion", "answer", "solution"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "chosen": ("chosen",),
    "rejected": ("rejected", "rejected_response"),
    "text": ("text", "content"),
    "tools": ("tools",),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "audios": ("audios", "audio"),
}
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "tool_response": "tool",
}
_MEDIA_PARTS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
_PLACEHOLDER = re.compile("(<image>|<video>)")
_EMPTY: tuple[object, ...] = (None, "", [])


def _normal_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


class Layouts:
    """Turns rows into samples, and keeps count of the layouts and the columns that it has met."""

    def __init__(self, columns: Mapping[str, str] | None = None) -> None:
        self._names = dict(FIELDS)
        for name, column in (columns or {}).items():
            if name not in FIELDS:
                raise InputError(text("scan.no_such_field", field=name, known=list(FIELDS)))
            self._names[name] = (_normal_name(column),)
        self._known: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        self.seen: Counter[Layout] = Counter()
        self.ignored: dict[str, None] = {}
        self.missing = dict(columns or {})  # named by the user, and in no row so far

    def _fields(self, columns: Iterable[str]) -> list[tuple[str, str]]:
        """Match columns to fields. Of several columns for a field, the preferred one is last."""
        spelled = {_normal_name(column): column for column in columns}
        return [
            (field, spelled[name])
            for field, names in self._names.items()
            for name in reversed(names)
            if name in spelled
        ]

    def knows(self, columns: Iterable[str]) -> bool:
        """Whether these column names make up a layout that we know."""
        return _layout(dict(self._fields(columns))) is not None

    def sample(self, value: object) -> Sample:
        """Turn one parsed row into a sample. Raises `RowError` if it has no known layout."""
        if not isinstance(value, dict):
            if not isinstance(value, (str, list)):
                raise RowError(text("scan.not_a_row"))
            value = {self._names["text" if isinstance(value, str) else "messages"][0]: value}
        columns = tuple(value)
        if (fields := self._known.get(columns)) is None:
            fields = self._learn(columns)
        row = {field: cell for field, column in fields if (cell := value[column]) not in _EMPTY}
        layout = _layout(row) or _layout(dict(fields))
        if layout is None:
            raise RowError(text("scan.no_layout", columns=[str(c)[:40] for c in columns[:12]]))
        if not row:
            raise RowError(text("scan.empty_row"))
        sample = _sample(layout, row)
        self.seen[layout] += 1
        return sample

    def _learn(self, columns: tuple[str, ...]) -> list[tuple[str, str]]:
        """Match a new set of columns to fields, and remember the result."""
        fields = self._fields(columns)
        for field, _ in fields:
            self.missing.pop(field, None)
        if len(self._known) < 1000:
            self._known[columns] = fields
            used = {column for _, column in fields}
            self.ignored.update((name, None) for name in columns if name and name not in used)
        return fields


def _layout(row: Mapping[str, object]) -> Layout | None:
    if "rejected" in row:
        return "preference"
    if "messages" in row:
        return "messages"
    if "output" in row and ("instruction" in row or "input" in row):
        return "alpaca"
    if "text" in row:
        return "text"
    return "alpaca" if "instruction" in row else None


def _sample(layout: Layout, row: Mapping[str, object]) -> Sample:
    if "audios" in row:
        raise RowError(text("scan.audio"))
    has_media = "images" in row or "videos" in row
    if layout == "text":
        content = _string(row.get("text", ""))
        if not has_media:
            return [content], None, []
        chats = [[{"role": "user", "content": content}]]
    elif layout == "preference":
        prompt = _chat(row)
        if "chosen" not in row and not (prompt and prompt[-1]["role"] == "assistant"):
            raise RowError(text("scan.half_pair"))
        answers = [_structured(row.get("chosen")), _structured(row["rejected"])]
        if not prompt and all(isinstance(answer, str) for answer in answers):
            return answers, None, []
        chats = [_answered(prompt, answer) for answer in answers]
    else:
        chats = [_chat(row)]
    if not chats[0]:
        raise RowError(text("scan.empty_row"))
    media: list[Media] = []
    if has_media or any(not isinstance(message["content"], str) for message in chats[0]):
        placed = [_place_media(chat, row) for chat in chats]
        chats, media = [chat for chat, _ in placed], placed[0][1]
    return list(chats), _tools(row["tools"]) if "tools" in row else None, media


def _chat(row: Mapping[str, object]) -> list[Message]:
    chat = _messages(row["messages"]) if "messages" in row else _alpaca(row)
    if "system" in row and not (chat and chat[0]["role"] == "system"):
        chat.insert(0, {"role": "system", "content": _string(row["system"])})
    return chat


def _alpaca(row: Mapping[str, object]) -> list[Message]:
    chat = _messages(row["history"]) if "history" in row else []
    instruction = _structured(row.get("instruction"))
    if isinstance(instruction, list):
        chat += _messages(instruction)
    elif parts := [_string(row[name]) for name in ("instruction", "input") if name in row]:
        chat.append({"role": "user", "content": "\n".join(parts)})
    if "output" in row:
        output = _structured(row["output"])
        turns = _messages(output) if isinstance(output, list) else None
        chat += turns or [{"role": "assistant", "content": _string(output)}]
    return chat


def _answered(prompt: list[Message], answer: object) -> list[Message]:
    """Join a preference pair's prompt to one of its two answers."""
    if answer is None:
        return prompt
    if isinstance(answer, (list, dict)):
        turns = _messages(answer if isinstance(answer, list) else [answer])
    else:
        turns = [{"role": "assistant", "content": _string(answer)}]
    if turns[0]["role"] != "assistant":  # the answer repeats the conversation
        system = [m for m in prompt[:1] if m["role"] == "system" != turns[0]["role"]]
        return system + turns
    return (prompt[:-1] if prompt and prompt[-1]["role"] == "assistant" else prompt) + turns


def _string(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _literal(value: object) -> object:
    """Parse a cell that holds a list or a dict: as JSON, or as Python, if pandas wrote it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _structured(value: object) -> object:
    """Return the value as a list of messages if it holds messages, and otherwise as text."""
    if value is None or (isinstance(value, str) and not value.startswith(("[{", "{"))):
        return value
    parsed = _literal(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    if isinstance(first, dict):
        keys = {_normal_name(key) for key in first}
        if {"role", "content"} <= keys or {"from", "value"} <= keys:
            return parsed if isinstance(parsed, list) else [parsed]
    return _string(value)


def _messages(value: object) -> list[Message]:
    value = _literal(value)
    if not isinstance(value, list):
        raise RowError(text("scan.not_messages"))
    return [message for item in value for message in _turns(item)]


def _turns(item: object) -> list[Message]:
    """Turn one element of a conversation into messages: one turn, or a question and its answer."""
    if isinstance(item, dict):
        item = {str(key).lower(): value for key, value in item.items() if value is not None}
        role = item.pop("role", None) or item.pop("from", None)
        if isinstance(role, str) and ("content" in item or "value" in item or "tool_calls" in item):
            content = item.pop("content" if "content" in item else "value", "")
            role = role.strip().lower()
            item["role"] = ROLES.get(role, role)
            item["content"] = content if isinstance(content, list) else _string(content)
            return [item]
        if "human" in item and "assistant" in item:
            item = [item["human"], item["assistant"]]
    if isinstance(item, list) and len(item) == 2:  # a question and its answer
        return [
            {"role": "user", "content": _string(item[0])},
            {"role": "assistant", "content": _string(item[1])},
        ]
    raise RowError(text("scan.not_messages"))


def _tools(value: object) -> list[Tool] | None:
    tools = _literal(value)
    tools = [_literal(tool) for tool in tools] if isinstance(tools, list) else [tools]
    schemas = [tool for tool in tools if isinstance(tool, dict)]
    if len(schemas) < len(tools):
        raise RowError(text("scan.bad_tools"))
    return schemas or None


def _place_media(
    chat: list[Message], row: Mapping[str, object]
) -> tuple[list[Message], list[Media]]:
    """Give every message a list of parts, and list the files in the order of their parts."""
    waiting = {}
    for kind in ("image", "video"):
        listed = _literal(row.get(f"{kind}s", []))
        waiting[kind] = list(listed) if isinstance(listed, list) else [listed]
    placeholders = any(waiting.values())
    media: list[Media] = []
    placed = []
    for message in chat:
        parts = []
        for kind, content in _parts(message["content"], placeholders):
            if kind == "text":
                parts.append({"type": kind, "text": content})
                continue
            if content is None and not waiting[kind]:
                raise RowError(text("scan.media_count", placeholder=f"<{kind}>"))
            media.append((kind, waiting[kind].pop(0) if content is None else content))
            parts.append({"type": kind})
        placed.append({**message, "content": parts})
    # Files without a placeholder go before the first question, as in ms-swift and TRL.
    rest = [(kind, source) for kind, sources in waiting.items() for source in sources]
    first = next((message for message in placed if message["role"] == "user"), placed[0])
    first["content"][:0] = [{"type": kind} for kind, _ in rest]
    return placed, rest + media


def _parts(content: str | list[Any], placeholders: bool) -> Iterable[tuple[str, object]]:
    """Yield each part of a message as its kind and its text or file.

    With `placeholders`, `<image>` and `<video>` in the text are parts too, whose file is None.
    """
    parts: list[Any] = [content] if isinstance(content, str) else content
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind == "text":
            words = _string(part.get("text") or "" if isinstance(part, dict) else part)
            for piece in filter(None, _PLACEHOLDER.split(words) if placeholders else [words]):
                is_media = placeholders and _PLACEHOLDER.fullmatch(piece)
                yield (piece[1:-1], None) if is_media else ("text", piece)
        elif isinstance(kind, str) and kind in _MEDIA_PARTS:
            yield _MEDIA_PARTS[kind], part.get(kind) or part.get("url") or part.get("path")
        else:
            raise RowError(text("scan.unknown_part", kind=str(kind)[:40]))
