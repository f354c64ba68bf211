"""Every message exists in both languages, and the tables match the code that names them."""

import ast
import re
import string
from pathlib import Path

import pytest

import oomcast
from oomcast.common.messages import MESSAGES
from oomcast.common.messages.text import LANGUAGES

PACKAGE = Path(oomcast.__file__).parent
TABLES = PACKAGE / "common" / "messages"
ONLY_IN_OLD_CAPTURES = ["guard.assumed_untrimmed"]


@pytest.fixture(scope="module")
def nodes():
    paths = [path for path in PACKAGE.rglob("*.py") if TABLES not in path.parents]
    paths.append(TABLES / "text.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def fields(sentence):
    return {name for _, name, _, _ in string.Formatter().parse(sentence) if name}


def literals(node):
    if isinstance(node, ast.IfExp):
        return literals(node.body) + literals(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) else []


def pattern_of(node):
    parts = (
        re.escape(p.value) if isinstance(p, ast.Constant) else r"([\w.-]*)" for p in node.values
    )
    return re.compile("".join(parts))


def test_both_languages_have_the_same_fields():
    unlike = [
        id
        for id, row in MESSAGES.items()
        if len(row) != len(LANGUAGES) or not all(row) or fields(row[0]) != fields(row[1])
    ]

    assert unlike == []


def test_no_sentence_was_left_in_english():
    prose = {id: row for id, row in MESSAGES.items() if re.search(r"([a-z]+ ){3}", row[0])}

    assert [id for id, row in prose.items() if max(row[1]) < "\u4e00"] == []


def test_every_table_is_registered_and_repeats_no_id():
    names = []
    for path in set(TABLES.glob("[a-z]*.py")) - {TABLES / "text.py"}:
        table = next(n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.Dict))
        names += [key.value for key in table.keys]

    assert sorted(names) == sorted(MESSAGES)


def test_every_message_that_is_named_exists_and_is_given_its_fields(nodes):
    wrong = []
    for call in nodes:
        if not (
            isinstance(call, ast.Call) and getattr(call.func, "id", "") == "text" and call.args
        ):
            continue
        first, given = call.args[0], {keyword.arg for keyword in call.keywords}
        for id in literals(first):
            if id not in MESSAGES or (None not in given and fields(MESSAGES[id][0]) - given):
                wrong.append(id)
        if isinstance(first, ast.JoinedStr) and not any(map(pattern_of(first).fullmatch, MESSAGES)):
            wrong.append(ast.unparse(first))

    assert wrong == []


def test_every_message_is_used(nodes):
    """An id that is put together counts as used when the code has each of its pieces."""
    strings = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    names = {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    pieces = {word for words in strings | names for word in re.split(r"[\s._]+", words)} | {""}
    built = [
        pattern_of(node)
        for node in nodes
        if isinstance(node, ast.JoinedStr) and re.match(r"f.[a-z]+\.", ast.unparse(node))
    ]

    def used(id):
        matches = filter(None, (pattern.fullmatch(id) for pattern in built))
        needed = (set(re.split("[._]", "_".join(match.groups()))) for match in matches)
        return id in strings or any(each <= pieces for each in needed)

    assert [id for id in MESSAGES if not used(id)] == ONLY_IN_OLD_CAPTURES
