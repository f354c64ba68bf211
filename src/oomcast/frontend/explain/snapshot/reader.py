"""Reads a PyTorch memory snapshot without running anything that its pickle names."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, NoReturn

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.explain.parse.frames import Frame

MAX_BYTES = 2**30
MAX_FRAMES = 200  # of one stack


class Stack(NamedTuple):
    """The call stack of an allocation."""

    frames: list[Frame]  # outermost first; Python's only
    site: str  # the innermost line that is not torch's own


class Event(NamedTuple):
    """One entry of the allocator's history, or one live block."""

    action: str
    address: int
    size: int
    stack: int  # an index into Snapshot.stacks


@dataclass
class Snapshot:
    """The part of a snapshot that is about one GPU: the one that failed, or else the fullest."""

    device: int = 0
    reserved: int = 0
    live: dict[int, Event] = field(default_factory=dict)  # by address, when the snapshot was taken
    holes: list[int] = field(default_factory=list)  # the sizes of the cached, unused blocks
    events: list[Event] = field(default_factory=list)
    device_free: int | None = None  # at the failure
    stacks: list[Stack] = field(default_factory=list)


class _PlainUnpickler(pickle.Unpickler):
    name = ""

    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise InputError(text("explain.pickle_code", name=self.name, what=f"{module}.{name}"[:100]))


def read_snapshot(file: IO[bytes], head: bytes, name: str) -> Snapshot:
    """Read a snapshot. `head` is its first block, which the caller has already read."""
    buffer = io.BytesIO(head)
    buffer.seek(0, io.SEEK_END)
    while block := file.read(2**24):
        if buffer.write(block) and buffer.tell() > MAX_BYTES:
            raise InputError(text("explain.pickle_large", name=name, limit=MAX_BYTES))
    unpickler = _PlainUnpickler(buffer)
    unpickler.name = name
    try:
        _check_memo(buffer)
        return _Reader(len(buffer.getbuffer())).read(unpickler.load())
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = f"{type(error).__name__}: {error}"[:100]
        raise InputError(text("explain.not_snapshot", name=name, reason=reason)) from error


def _check_memo(buffer: io.BytesIO) -> None:
    """Refuse a pickle whose memo has an index larger than the file.

    The unpickler makes a table as long as the largest index, and one bad byte can ask for 64 GB.
    Runs of opcodes with a fixed length are stepped over at once, for speed.
    """
    fixed = [
        re.escape(op.code.encode("latin-1")) + b"." * (op.arg.n if op.arg else 0)
        for op in pickletools.opcodes
        if (op.arg is None or op.arg.n >= 0) and op.name not in ("LONG_BINPUT", "STOP")
    ]
    run = re.compile(b"(?:" + b"|".join(fixed) + b"){0,1000}", re.DOTALL)
    data, name = buffer.getvalue(), ""
    buffer.seek(0)
    while name != "STOP" and (match := run.match(data, buffer.tell())):
        buffer.seek(match.end())
        opcode, argument, _ = next(pickletools.genops(buffer))
        name = opcode.name
        if name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("an index lies outside the file")
    buffer.seek(0)


class _Reader:
    def __init__(self, size: int) -> None:
        self.snapshot, self._size = Snapshot(), size
        self._stacks: dict[tuple[int, ...], int] = {}

    def read(self, data: Any) -> Snapshot:
        data = {"segments": data} if isinstance(data, list) else data  # `memory_snapshot()`
        snapshot, segments, traces = self.snapshot, data["segments"], data.get("device_traces", [])
        if sum(map(len, (*traces, *(segment["blocks"] for segment in segments)))) > self._size:
            raise ValueError("its lists repeat")  # references let a small file stand for billions
        totals: dict[int, int] = {}
        for segment in segments:
            device = int(segment.get("device", 0))
            totals[device] = totals.get(device, 0) + int(segment["total_size"])
        failed = [at for at, trace in enumerate(traces) if any(e["action"] == "oom" for e in trace)]
        snapshot.device = failed[0] if failed else max(totals, key=lambda device: totals[device])
        snapshot.reserved = totals.get(snapshot.device, 0)
        for segment in segments:
            if segment.get("device", 0) == snapshot.device:
                self._read_segment(segment)
        for entry in traces[snapshot.device] if snapshot.device < len(traces) else ():
            if entry["action"] == "oom" and "device_free" in entry:
                snapshot.device_free = int(entry["device_free"])
            address, size = int(entry.get("addr", 0)), int(entry.get("size", 0))
            stack = self._stack(
                entry.get("frames") if entry["action"] in ("alloc", "oom") else None
            )
            snapshot.events.append(Event(str(entry["action"]), address, size, stack))
        return snapshot

    def _read_segment(self, segment: Any) -> None:
        address = int(segment["address"])
        for block in segment["blocks"]:
            size = int(block["size"])
            if block["state"] == "inactive":
                self.snapshot.holes.append(size)
            else:
                history = (block.get("history") or [block])[0]  # torch 2.0 keeps frames there
                self.snapshot.live[address] = Event(
                    "alloc", address, size, self._stack(history.get("frames"))
                )
            address += size

    def _stack(self, raw: Any) -> int:
        """Return the index of a stack in `Snapshot.stacks`. Equal stacks get one index.

        PyTorch shares frames between stacks, so their ids are usually enough to recognise one.
        """
        raw = (raw or [])[:MAX_FRAMES]
        ids = tuple(map(id, raw))
        if ids not in self._stacks:
            python = [
                f for f in raw if str(f["filename"]).endswith(".py") or "<" in f["filename"][:1]
            ]
            lines = tuple(hash((f["filename"], f["line"])) for f in python)
            if lines not in self._stacks:
                self._stacks[lines] = len(self.snapshot.stacks)
                self.snapshot.stacks.append(_stack_of(python))
            self._stacks[ids] = self._stacks[lines]
        return self._stacks[ids]


def _stack_of(innermost_first: list[Any]) -> Stack:
    frames = [Frame(str(f["filename"]).replace("\\", "/"), str(f["name"])) for f in innermost_first]
    own = next((at for at, frame in enumerate(frames) if "/torch/" not in f"/{frame.path}"), 0)
    if not frames:
        return Stack([], "")
    name = frames[own].path.rpartition("/")[2]
    site = f"{name}:{innermost_first[own]['line']} in {frames[own].function}"
    return Stack(frames[::-1], site[:200])
