"""Fixtures that forecast the small jobs in jobs.py."""

import pytest
from job_server import JobServer


@pytest.fixture(scope="package")
def forecast(tmp_path_factory):
    with JobServer(tmp_path_factory.mktemp("jobs")) as server:
        yield server.forecast
