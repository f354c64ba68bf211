"""The quick way to a frame's module gives what `inspect`'s own search does."""

import inspect
import json
import sys

import pytest

from oomcast.agent.sandbox import frame_modules


def frame_of(names):
    return eval("__import__('sys')._getframe()", names)


def test_a_frame_of_a_module_is_placed_without_a_search():
    frame = sys._getframe()

    assert frame_modules._module_of(None, frame) is inspect.getmodule(frame)


@pytest.mark.parametrize(
    "subject",
    [frame_of({}), frame_of({"__name__": "json"}), frame_of(vars(json)), json.loads, json, 3],
    ids=["no name", "a borrowed name", "code from elsewhere", "function", "module", "number"],
)
def test_anything_else_gets_the_usual_answer(subject):
    assert frame_modules._module_of(inspect.getmodule, subject) is inspect.getmodule(subject)
