"""The helpers in agent/patching.py, through which other libraries are patched."""

import importlib
import types

import pytest

from oomcast.agent import patching


def test_a_missing_target_names_the_library():
    with pytest.raises(patching.MissingTargetError, match=rf"pytest {pytest.__version__} has no"):
        patching.wrap(pytest, "absent")(lambda original: None)


def test_a_wrapper_gets_the_original():
    module = types.ModuleType("library")
    module.double = lambda number: 2 * number
    patching.wrap(module, "double")(lambda original, number: original(number) + 1)
    assert module.double(3) == 7


def test_a_hook_waits_for_a_module_that_is_half_imported(tmp_path, monkeypatch):
    (tmp_path / "half_imported.py").write_text(
        "from oomcast.agent import patching\n"
        "seen = []\n"
        "patching.when_imported(__name__)(lambda module: seen.append(module.last))\n"
        "last = 'defined'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("half_imported").seen == ["defined"]
