"""Fixtures for the tests of `scan`."""

import contextlib
import json

import pytest
from small_tokenizer import small_tokenizer

from oomcast.frontend.scan import child, dataset
from oomcast.recipes.scan.tokens import Meter


@pytest.fixture(scope="session")
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="session")
def model(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def scan(model, tmp_path, monkeypatch):
    """Scans a path, bytes, text or rows in this process: a child takes seconds to start."""
    monkeypatch.setattr(
        child, "start", lambda settings, _: contextlib.nullcontext(Meter(settings).measure)
    )

    def run(data, name="data.jsonl", model=model, **options):
        if isinstance(data, list):
            data = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in data)
        if isinstance(data, (str, bytes)):
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
            data = tmp_path / name
        return dataset.scan(data, str(model), dataset.Options(**options))

    return run
