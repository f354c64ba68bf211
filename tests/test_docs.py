"""The manual's commands run, and its links lead somewhere.

In a ```console block, each `$ ` line is run by bash, in a folder of that page's own which has a
copy of examples/. It must exit with 0, or with 1 where the output shown says OUT OF MEMORY, or as a
closing `# exit N` says. Where output is shown, its first line must be printed.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])


def name(page):
    return str(page.relative_to(ROOT))


def commands(page):
    """Each command, with the lines shown under it."""
    for block in re.findall(r"^```console\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        for part in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, _, shown = part.replace("\\\n", "").partition("\n")
            yield command, shown.strip().splitlines()


def exit_code(command, shown):
    if stated := re.search(r"# exit (\d+)$", command):
        return int(stated[1])
    return int(
        " plan " in command and bool(re.search("OUT OF MEMORY|显存不足", "".join(shown[:1])))
    )


def squeezed(words):
    """Figures move a little with the libraries' versions, and lines wrap with the terminal."""
    return re.sub(r"[\d.,\s]+", "", words)


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=name)
def test_the_commands_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for command, shown in commands(page):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )

        assert done.returncode == exit_code(command, shown), f"{command}\n{done.stdout}"
        assert squeezed("".join(shown[:1])) in squeezed(done.stdout), f"{command}\n{done.stdout}"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)

    assert [target for target in targets if not (page.parent / target).exists()] == []
