"""`oomcast plan` end to end, on notebooks."""

import json
import os
import textwrap

import pytest

from oomcast.common import notebook
from oomcast.common.capture.file import Capture
from oomcast.common.capture.request import Request
from oomcast.common.errors import InputError
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.paste import mended_command, paste
from oomcast.frontend.plan.verdict import Result

MIB = 2**20
MODEL = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Tanh()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(rows=8):
    loss = model(torch.empty(rows, 128, device="cuda")).sum()
    loss.backward()
    optimizer.step()
    return loss
"""
TRAINER = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=32000, hidden_size=64, intermediate_size=128, num_hidden_layers=1,
    num_attention_heads=2,
)
rows = [{"input_ids": [5] * 512, "labels": [5] * 512}] * 24
arguments = transformers.TrainingArguments("out", per_device_train_batch_size=8, report_to="none")
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows)
"""


def document(*cells, **metadata):
    """A notebook that begins with a cell of text, so that its first code is cell 2."""
    code = [textwrap.dedent(cell).strip("\n").splitlines(keepends=True) for cell in cells]
    return {
        "nbformat": 4,
        "metadata": metadata,
        "cells": [
            {"cell_type": "markdown", "source": "# 微调\n!touch prose"},
            *({"cell_type": "code", "source": lines, "outputs": []} for lines in code),
        ],
    }


@pytest.fixture
def plan(oomcast, tmp_path):
    """Forecasts a notebook from the folder above it. Returns the JSON, report and output."""
    (tmp_path / "my work").mkdir()

    def run(*cells, options=("--no-fixes",), env=None):
        (tmp_path / "my work/trl.ipynb").write_text(json.dumps(document(*cells)))
        words = ["--gpu", "T4", "--json", "answer.json", "--show-output", *options]
        env = {"COLUMNS": "400", **(env or {})}
        done = oomcast("plan", *words, "my work/trl.ipynb", cwd=tmp_path, env=env)
        return json.loads((tmp_path / "answer.json").read_bytes()), done.stdout, done.stderr

    return run


def test_magics_work_as_in_jupyter_and_no_file_changes(plan, tmp_path):
    (tmp_path / "my work/data.txt").write_text("beside the notebook")

    answer, screen, output = plan(
        "%load_ext autoreload\n%autoreload 2\n%matplotlib inline\n%load_ext tensorboard",
        "%%capture --no-stderr shown\n%env ROWS=16\nname = 'data'\nlisted = !cat {name}.txt",
        "%%writefile helper.py\nSTEPS = 4",
        "import asyncio, helper, os\nawait asyncio.sleep(0)\nshown.show()\ndisplay(listed)",
        "#@title A form\n\n%%bash\necho from-$((40 + 2))",
        MODEL,
        "#@title Train\n%%time\nfor _ in range(helper.STEPS):\n"
        "    %time last = step(int(os.environ['ROWS']))",
        "%tensorboard --logdir runs\n%cd ..\nprint('now in', os.getcwd(), last.shape)",
    )

    assert (answer["verdict"], answer["coverage"]["steps"]) == ("fits", 4)
    assert answer["command"] == ["my work/trl.ipynb"]
    for words in ("['beside the notebook']", "from-42", f"now in {tmp_path} "):
        assert words in output
    assert sorted(os.listdir(tmp_path / "my work")) == ["data.txt", "trl.ipynb"]
    assert "--max batch -- 'my work/trl.ipynb'" in screen and "oomcast run" not in screen


def test_installs_and_logins_are_skipped_wherever_they_stand(plan, tmp_path):
    for name in ("uv", "conda", "apt-get", "wandb", "pip"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho real {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "my work/needs.txt").write_text("\ufeffrich<1  # old\r\nipython\r\n")

    _, screen, output = plan(
        """
        import subprocess, sys
        !cd . && pip install -q "jinja2==0.1" pytest absent-package && echo went-on
        %pip install -r needs.txt
        !{sys.executable} -m pip install --no-index absent-package
        subprocess.check_call([sys.executable, "-m", "pip", "install", "--no-index", "absent"])
        !apt-get install -y x; conda install x; uv pip install x; wandb login key
        !uv run install; pip list
        """,
        """
        import getpass, os
        from google.colab import drive, userdata
        from huggingface_hub import login, notebook_login, utils
        from kaggle_secrets import UserSecretsClient
        drive.mount("/content/drive"); notebook_login(); login(getpass.getpass())
        assert "authorization" not in utils.build_hf_headers(token=userdata.get("ABSENT"))
        login(token=UserSecretsClient().get_secret("MINE"))
        print("sends", utils.build_hf_headers()["authorization"])
        """,
        f"{MODEL}\nstep()",
        env={
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "MINE": "made-up",
            "HF_TOKEN": "",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "0",
        },
    )

    really_ran = [line for line in output.splitlines() if line.startswith("real ")]
    assert really_ran == ["real uv run install", "real pip list"]
    assert "went-on" in output and "sends Bearer made-up" in output and "ERROR" not in output
    assert "installs were skipped" in screen
    assert "installs jinja2==0.1, but" in screen and "installs rich<1, but" in screen
    assert screen.count("The notebook installs") == 2


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["x = 1", "%%time\n\nx = 2\nx / 0"], ["trl.ipynb:cell 3:4", "cell 3, line 4", "x / 0"]),
        (["def f():\n    !true\n    return {}['key']", "f()"], ["cell 2:3", "cell 3, line 1"]),
        (["x = 1", "x = 2\nif x\n    pass"], ["cell 3:2", "SyntaxError", "if x"]),
        (["%%writefile bad.py\n1 / 0", "%run bad.py"], ["bad.py:1"]),
    ],
)
def test_a_crash_is_placed_in_its_cell(plan, cells, words):
    _, screen, _ = plan(*cells)

    assert screen.startswith("WILL CRASH") and "runpy" not in screen
    assert [each for each in words if each not in screen] == []


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("!pip install absent\nimport absent", "A dry run installs nothing"),
        ("!pip install rich==0.1\nimport rich\nrich.old_name", "other versions"),
        ("open('/kaggle/input/rows.csv')", "This machine has no /kaggle"),
        ("rows = int(input())", "Nobody can type"),
        ("from google.colab import widgets", "only part of Colab's modules"),
    ],
)
def test_a_crash_that_only_a_dry_run_may_have_is_not_blamed_on_the_notebook(plan, cell, words):
    _, screen, _ = plan(cell)

    assert screen.startswith("UNKNOWN") and words in screen


@pytest.mark.parametrize(("ending", "needs"), [("", 2), (";", 1)])
def test_a_value_that_a_cell_shows_stays_in_memory(plan, ending, needs):
    large = "large = torch.empty(2**28, device='cuda')"

    answer, _, _ = plan(MODEL, f"{large}\nlarge{ending}", f"del large\n{large}\nstep()")

    assert answer["gpus"][0]["peak_allocated"] // (1024 * MIB) == needs
    assert answer["gpus"][0]["largest_tensors"][0]["site"].endswith((":cell 3:1", ":cell 4:2"))


def test_a_value_is_followed_into_a_function_of_another_cell(plan):
    decide = "def decide(loss):\n    if loss < 0.5:\n        step(10**8)"

    answer, screen, _ = plan(MODEL, decide, "for _ in range(3):\n    decide(step().item())")

    assert answer["verdict"] == "unknown" and "trl.ipynb:cell 3:2" in screen


def test_a_job_that_a_cell_starts_is_forecast(plan):
    answer, _, _ = plan(
        f"%%writefile train.py\n{MODEL}\nstep(10**8)", "%env PYTHONPATH=.\n!python train.py"
    )

    assert answer["verdict"] == "oom"


def test_the_guards_fix_is_written_for_a_notebook_and_fits_when_pasted(plan):
    options = ("--memory-limit", "1GiB", "--no-fixes")
    job, result = Job(["trl.ipynb"], Request()), Result(Capture())
    first, last = paste(job, result, {"guard": True})

    before, _, _ = plan(TRAINER, "trainer.train()", options=options)
    after, screen, _ = plan(first, TRAINER, last, "trainer.train()", options=options)

    assert (before["fits"], after["fits"]) == (False, True)
    assert "expandable_segments:True" in screen and "oomcast run" not in screen
    assert mended_command(job, result, {"guard": True}) is None


def test_a_notebook_that_forecasts_itself_does_so_only_once(plan):
    _, _, output = plan("!oomcast plan --gpu T4 trl.ipynb")

    assert output.count("was not forecast") == 1


def test_run_says_how_to_guard_a_notebook(oomcast, tmp_path):
    (tmp_path / "train.ipynb").write_text(json.dumps(document("1")))

    done = oomcast("run", "train.ipynb", cwd=tmp_path)

    assert done.returncode == 2 and "GuardCallback" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_notebook_reads_alike_however_it_was_saved(tmp_path, encoding):
    saved = document("名字 = 1\r\nprint(名字)", "  ")
    saved["cells"].append({"cell_type": "code", "source": "as one string"})
    (tmp_path / "a.ipynb").write_text(json.dumps(saved, ensure_ascii=False), encoding=encoding)

    cells = notebook.code_cells(tmp_path / "a.ipynb")

    assert cells == [(2, "名字 = 1\nprint(名字)"), (4, "as one string")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "not JSON"),
        ("<!DOCTYPE html>", "download the raw file"),
        ("[1]", "no list of cells"),
        ('{"nbformat": 3, "worksheets": []}', "no list of cells"),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', "no list of cells"),
        (json.dumps(document()), "no code"),
        (json.dumps(document("x <- 1", kernelspec={"language": "R"})), "written in R"),
    ],
)
def test_a_file_that_is_no_python_notebook_is_refused_with_the_reason(tmp_path, content, words):
    (tmp_path / "a.ipynb").write_text(content)

    with pytest.raises(InputError, match=words):
        notebook.code_cells(tmp_path / "a.ipynb")


def test_a_notebook_past_the_limit_is_refused(tmp_path):
    with open(tmp_path / "a.ipynb", "wb") as file:
        file.truncate(notebook.MAX_BYTES + 1)

    with pytest.raises(InputError, match="Clear its outputs"):
        notebook.code_cells(tmp_path / "a.ipynb")
