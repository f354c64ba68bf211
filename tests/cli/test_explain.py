"""The command line of `oomcast explain`: its inputs, outputs and language."""

import json
import re
import subprocess
import sys

import pytest
from explain.made import WHOLE

SECRETS = WHOLE.replace(
    "train.py --model_name_or_path Qwen/",
    "/home/mira/train.py --hub_token hf_AbCdEf0123456789AbCdEf --data 'C:\\Users\\mira\\d.json' "
    "--report_url https://mira:hunter2@example.org --model_name_or_path /Users/mira/",
)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "train.log").write_text(WHOLE, encoding="utf-8")
    return tmp_path / "train.log"


def test_standard_input_to_json(oomcast):
    done = oomcast("explain", "--json", "-", input=WHOLE)

    assert (done.returncode, json.loads(done.stdout)["causes"][0]["id"]) == (0, "logits")


def test_the_language_is_the_options_or_else_the_locales(oomcast, log):
    chinese = {"OOMCAST_LANG": "", "LC_ALL": "zh_CN.UTF-8", "PYTHONUTF8": "1"}

    assert oomcast("explain", log, env=chinese).stdout.startswith("GPU 0 显存不足")
    assert oomcast("explain", log, "--lang", "en", env=chinese).stdout.startswith("OUT OF MEMORY")


def test_markdown_has_no_home_folder_or_token(oomcast):
    reply = oomcast("explain", "--markdown", input=SECRETS).stdout

    assert "~/train.py --hub_token REDACTED" in reply
    assert not [secret for secret in ("mira", "hf_Ab", "hunter2") if secret in reply]


@pytest.mark.parametrize("name", ["missing.log", "."])
def test_an_unreadable_file_is_bad_input(oomcast, name):
    done = oomcast("explain", name)

    assert (done.returncode, done.stderr.startswith(f"oomcast: Cannot read {name}")) == (2, True)


def test_the_log_is_never_overwritten(oomcast, log):
    assert oomcast("explain", log, "--json", log).returncode == 2
    assert log.read_text(encoding="utf-8") == WHOLE


def test_options_may_be_written_with_a_space_or_an_equals_sign(oomcast, log):
    spaced = oomcast("explain", log, "--lang", "zh", "--model", "Qwen3-8B", "--markdown")
    joined = oomcast("explain", log, "--lang=zh", "--model=Qwen3-8B", "--markdown")

    assert spaced.stdout == joined.stdout != ""
    assert oomcast("explain", log, "--model").returncode == 2


def test_markup_and_escape_codes_in_a_log_stay_text(oomcast):
    log = "KeyError: '[bold]a[/oops] :smile: \x1b]0;title\x07\x1b[5mb'"

    coloured = {"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm"}
    shown = oomcast("explain", input=log, env=coloured).stdout

    assert "[bold]a[/oops] :smile:" in " ".join(shown.split())
    assert set(re.findall("\x1b[^m]*m", shown)) <= {f"\x1b[{n}m" for n in ("0", "1", "1;31", "36")}
    assert shown.startswith("\x1b[1;31m")


def test_nothing_heavy_is_imported(log):
    command = [sys.executable, "-X", "importtime", "-m", "oomcast", "explain", log]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}

    assert "typer" in imported
    assert not imported & {"torch", "transformers", "jinja2", "yaml"}
