"""What a scan found. Lengths are tokens."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.messages.text import Text, text

LISTED = 1000


def place(index: int, line: int | None) -> Text:
    return text("scan.row" if line is None else "scan.line", index=index, line=line)


@dataclass
class Row:
    index: int  # counted from 0, as in `dataset[index]`
    line: int | None  # where the row starts, counted from 1; None in Parquet
    length: int
    media: int = 0  # how much of the length is images and video


@dataclass
class Rows:
    """The rows that are longer than `above`. At most LISTED are named, the longest first."""

    above: int
    count: int
    rows: list[Row]


@dataclass
class BrokenRow:
    index: int
    line: int | None
    reason: Text

    @property
    def place(self) -> Text:
        return place(self.index, self.line)


@dataclass
class Summary:
    min: int
    median: int
    p90: int
    p99: int
    max: int
    mean: float
    total: int


@dataclass
class Bin:
    low: int
    high: int  # included
    rows: int


@dataclass
class Padding:
    batch: int
    length: int  # of the average batch
    waste: float  # the share of its tokens that are padding


@dataclass
class Fit:
    gpu: str
    command: str  # the forecast, but for its length
    too_long: Rows | None  # `above` was seen to fit, and is 0 if nothing did; None if unknown
    reasons: list[Text] = field(default_factory=list)  # why it is unknown


@dataclass
class Copy:
    path: str
    kept: int
    dropped: int
    limit: int


@dataclass
class Scan:
    path: str
    model: str
    format: str  # json, jsonl, csv, parquet, text
    encoding: str | None
    layout: str  # alpaca, messages, preference, text
    rows: int  # measured; broken rows are not among them
    lengths: Summary
    histogram: list[Bin]
    longest: list[Row]
    outliers: Rows
    padding: list[Padding]
    media_tokens: int = 0
    broken_count: int = 0
    broken: list[BrokenRow] = field(default_factory=list)  # the first LISTED
    over_cutoff: Rows | None = None
    regrown: Rows | None = None  # with their lengths after the round trip
    fit: Fit | None = None
    copy: Copy | None = None
    assumptions: list[Text] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        if self.broken_count:
            return 2
        if self.fit is None:
            return 0
        return 3 if self.fit.too_long is None else int(self.fit.too_long.count > 0)
