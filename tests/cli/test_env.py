"""`oomcast env`, and the shell's completion of commands and options."""

import json
import subprocess
from importlib import metadata


def test_it_names_versions_and_hides_what_is_private(oomcast):
    env = {"OOMCAST_NOTE": "/home/mira/x hf_AbCdEf0123456789AbCdEf", "HF_TOKEN": "private"}

    facts = json.loads(oomcast("env", "--json", "-", env=env).stdout)

    assert facts["packages"]["torch"] == metadata.version("torch")
    assert "OOMCAST_NOTE=~/x REDACTED" in facts["variables"]
    assert "private" not in str(facts)


def test_in_chinese(oomcast):
    assert "\n系统：" in oomcast("env", "--lang", "zh").stdout


def test_the_shell_completes_commands_and_options(oomcast):
    def complete(line):
        script = 'export COMP_WORDS="$1" COMP_CWORD="$2" _OOMCAST_COMPLETE=complete_bash; oomcast'
        command = ["bash", "-c", script, "-", line, str(line.count(" "))]
        return subprocess.check_output(command, text=True).split()

    assert complete("oomcast ex") == ["explain"]
    assert complete("oomcast explain --mar") == ["--markdown"]
    assert complete("oomcast report --lang z") == ["zh"]
