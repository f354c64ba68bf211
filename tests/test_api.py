import pickle
import subprocess
import sys

import pytest
from logs.made import WHOLE

import oomcast


def test_the_public_names():
    assert sorted(oomcast.__all__) == [
        "Answer", "Guard", "GuardCallback", "InputError", "OomcastError", "explain", "plan", "scan",
    ]  # fmt: skip
    assert all(callable(getattr(oomcast, name)) for name in oomcast.__all__)


def test_importing_the_package_imports_nothing_else():
    code = "import oomcast, sys; print(*(m for m in sys.modules if m.startswith(('oomcast', 'torch'))))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "oomcast\n"


def test_explain_takes_text_or_files(tmp_path):
    (tmp_path / "train.log").write_text(WHOLE, encoding="utf-8")

    answer = oomcast.explain(log=WHOLE)

    assert answer["causes"][0]["id"] == "logits"
    assert answer == oomcast.explain(tmp_path / "train.log") == pickle.loads(pickle.dumps(answer))
    assert '<html lang="zh">' in oomcast.explain(log=WHOLE, lang="zh").html()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: oomcast.explain(), "empty"),
        (lambda: oomcast.explain(log=WHOLE, lang="fr"), "Unknown language"),
        (lambda: oomcast.plan("python train.py", gpu="4091"), "4090"),
        (lambda: oomcast.plan("python train.py", lora=8), "--model"),
        (lambda: oomcast.scan("missing.json", model="gpt2"), r"missing\.json"),
    ],
)
def test_bad_input_raises_with_the_reason(call, message):
    with pytest.raises(oomcast.InputError, match=message):
        call()
