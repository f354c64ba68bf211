"""The job's command, as it was typed or as a launcher listed it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from oomcast.frontend.explain.parse.lines import Line

LONGEST = 200  # lines of one command
MAX_TRIED = 10
_HINTS = ("python", "run ", "deepspeed ", "launch", " train", "swift ", "trl ")
_TYPED = re.compile(
    r"(?<![\w/.-])((?:[A-Z_]{3,40}=\S{1,200} +){0,12})"
    r"(torchrun +\S|deepspeed +(?:--|\S+\.py)|accelerate launch|llamafactory-cli +train"
    r"|swift +(?:sft|rlhf|pt)|axolotl +train|trl +(?:sft|dpo)|python[\d.]* +(?:-[um] |\S+\.py))"
)
_LISTED = re.compile(r"\['[^']{0,300}python[\d.]*', ((?:'[^']*'(?:, )?)+)\]")
_KEPT_VARIABLES = ("VISIBLE_DEVICES", "ALLOC_CONF", "NPROC_PER_NODE", "FORCE_TORCHRUN")


@dataclass
class Command:
    words: list[str]
    line: Line
    variables: list[str] = field(default_factory=list)  # NAME=value, of those that bear on memory

    @property
    def launched(self) -> bool:
        """It starts one process for each GPU."""
        named = self.words[0] in ("torchrun", "deepspeed", "accelerate")
        return named or any("torch.distributed" in word for word in self.words[:4])


def find_command(lines: Sequence[Line], failure: Line) -> Command | None:
    """The last before the failure, or else the first after it."""
    starts = [
        at
        for at, line in enumerate(lines)
        if any(part in line.text for part in _HINTS)
        and (_LISTED.search(line.text) or _TYPED.search(line.text))
    ]
    before = [at for at in starts if lines[at].index <= failure.index]
    for at in [*reversed(before), *starts[len(before) :]][:MAX_TRIED]:
        if found := _listed(lines[at]) or _typed(lines[at : at + LONGEST]):
            return found
    return None


def _listed(line: Line) -> Command | None:
    """DeepSpeed prints one rank's arguments as a Python list."""
    if not (match := _LISTED.search(line.text)):
        return None
    words = [word for word in re.findall("'([^']*)'", match[1]) if word != "-u"]
    own = [word for word in words if not word.startswith("--local_rank=")]
    launcher = "deepspeed" if own != words or "launch.py" in line.text else "python"
    return Command([launcher, *own], line) if own else None


def _typed(lines: Sequence[Line]) -> Command | None:
    if not (match := _TYPED.search(lines[0].text)):
        return None
    whole = lines[0].text[match.start(2) :]
    for line in lines[1:]:
        if not (whole.endswith("\\") or re.match(r"--\w", line.text)):
            break
        whole = f"{whole.removesuffix(chr(92))} {line.text}"
    whole = re.split(r" (?:[|&]|\d?>)|[;`]|(?<=\s)[^\0-\x7f]{2}", whole.replace(" \\ ", " "))[0]
    try:
        words = shlex.split(whole.replace("\\", "/").rstrip("/ "), comments=True)
    except ValueError:  # a quote was left open
        words = whole.split()
    variables = [word for word in match[1].split() if any(name in word for name in _KEPT_VARIABLES)]
    return Command(words, lines[0], variables) if words else None
