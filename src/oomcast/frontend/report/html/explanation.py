"""Builds the HTML page of an explanation, with one part for each failure."""

from __future__ import annotations

from oomcast.common.messages.text import text
from oomcast.frontend.explain.answer import Diagnosis, Explanation
from oomcast.frontend.report.explanation import headline, sections
from oomcast.frontend.report.html.charts import Chart
from oomcast.frontend.report.html.memory import MAX_POINTS
from oomcast.frontend.report.html.page import Entry, Page, Panel, Part, Stack, render

_COLOURS = {"tensors": "peak", "cache": "cached", "others": "gradients", "outside": "overhead"}
_HALF_WIDTH = ("request", "notes", "futile", "alive")


def to_html(explanation: Explanation, language: str = "en") -> str:
    pages = []
    for number, failure in enumerate(explanation.failures):
        page = Page("bad" if failure.causes else "good", headline(explanation, number, language))
        page.lead = explanation.notes if number == 0 else []
        page.panels = [_gpu_memory(failure), _growth(failure)]
        ordered = sorted(
            sections(failure, language), key=lambda s: (s.name == "next", s.name in _HALF_WIDTH)
        )
        for name, heading, items, numbered in ordered:
            entries = [Entry(*item) for item in items if name != "memory"]
            page.panels.append(
                Panel(name, heading, entries=entries, numbered=numbered, half=name in _HALF_WIDTH)
            )
        pages.append(page)
    return render(pages, language)


def _gpu_memory(failure: Diagnosis) -> Panel:
    facts = failure.facts
    parts = [
        Part(_COLOURS.get(name, name), text(f"explain.memory_{name}"), size)
        for name, size in failure.memory.items()
        if name != "free"  # the request starts where the used memory ends
    ]
    if parts and facts.requested_bytes:
        parts.append(Part("over", text("explain.heading_request"), facts.requested_bytes))
    label = "GPU" if facts.device is None else f"GPU {facts.device}"
    stacks = [Stack(label, parts, facts.capacity_bytes or 0)] if parts else []
    return Panel("memory", text("explain.heading_memory"), stacks=stacks)


def _growth(failure: Diagnosis) -> Panel:
    panel, series = Panel("steps", text("html.growth")), failure.series
    if len(series) > 2:
        points = list(enumerate(series, 1))[:: len(series) // MAX_POINTS + 1]
        chart = panel.chart = Chart(1, len(series), max(series), height=190)
        chart.area("peak", "", points)
        for number, size in points:
            chart.tip(number, size, [text("html.part", part=f"#{number}", size=size)])
        chart.bytes_up()
        chart.count_along()
    return panel
