"""The Hub's cache takes downloads and nothing else, and the datasets cache takes nothing."""

import http.server
import sys
import threading

import pytest

from oomcast.common.capture.job import Ended
from oomcast.common.capture.request import Request
from oomcast.frontend.launch import launch

JOB = """
import os, shutil, datasets, huggingface_hub
path = huggingface_hub.hf_hub_download("me/model", "config.json")
open(path, "w").write("saved over the download")
shutil.rmtree(os.path.dirname(path))
rows = datasets.Dataset.from_json("rows.jsonl").map(lambda row: {"score": 0.5})
print(rows[0], os.path.exists(path), rows.cache_files[0]["filename"].endswith(".arrow"))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for header in (("X-Repo-Commit", "a" * 40), ("ETag", '"b"'), ("Content-Length", "2")):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_is_kept_and_what_the_job_does_to_the_caches_is_not(tmp_path, hub):
    cache = tmp_path / "cache"
    cache.mkdir()
    (tmp_path / "rows.jsonl").write_text('{"x": 1}\n')
    env = {"HF_HUB_CACHE": str(cache), "HF_DATASETS_CACHE": str(cache), "HF_ENDPOINT": hub}
    env |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}

    capture = launch([sys.executable, "-c", JOB], Request(), cwd=tmp_path, env=env)

    assert capture.last(Ended).output_tail.endswith("{'x': 1, 'score': 0.5} False True\n")
    assert (cache / "models--me--model/snapshots" / ("a" * 40) / "config.json").read_text() == "{}"
    assert not [path for path in tmp_path.rglob("*") if path.suffix == ".arrow"]
