"""The user's lines are found wherever their script lies."""

import runpy

import pytest
import torch

from oomcast.agent import frames
from oomcast.agent.guard import state
from oomcast.agent.monitor import census
from oomcast.recipes import __file__ as recipes

SCRIPT = """\
def attend(allocate):
    attn_weights = allocate()

def call(function):
    return function()
"""


@pytest.fixture(params=["oomcast/examples", "my-oomcast-jobs", "torch"])
def script(request, tmp_path):
    path = tmp_path / request.param / "train.py"
    path.parent.mkdir(parents=True)
    path.write_text(SCRIPT)
    return path


def function_in(file, body):
    """A function whose frame belongs to `file`."""
    namespace = {"torch": torch}
    exec(compile(f"def function(): {body}", file, "exec"), namespace)
    return namespace["function"]


@pytest.mark.parametrize("raised_in", [state.__file__, torch.nn.functional.__file__])
def test_a_failed_allocation_is_blamed_on_the_users_line(script, raised_in):
    allocate = function_in(raised_in, "raise RuntimeError('Tried to allocate 2.00 GiB')")

    with pytest.raises(RuntimeError) as caught:
        runpy.run_path(str(script))["attend"](allocate)
    wanted = census.request(caught.value, "forward", tokens=0)

    assert (wanted.site, wanted.kind, wanted.size) == (f"{script}:2", "attention", 2 * 2**30)


def test_the_running_line_is_the_users(script):
    assert runpy.run_path(str(script))["call"](frames.running_line) == f"{script}:5"


def test_a_recipe_is_the_users_script_and_not_ours():
    assert frames.is_ours(state.__file__)
    assert not frames.is_ours(recipes)
    assert not frames.is_ours(frames.PACKAGE.rstrip("/") + "-jobs/train.py")
