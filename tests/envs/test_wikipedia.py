"""Where Wikipedia comes from, with a hub on loopback."""

import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from envs.search import Index
from tests.helpers import ROOT


class Hub(BaseHTTPRequestHandler):
    """The hub's routes for listing and downloading, with one file of Wikipedia."""

    FILE = "20231101.en/train-00000-of-00001.parquet"

    def do_GET(self):
        pyarrow.parquet.write_table(pyarrow.table({"title": ["Peru"], "text": ["Lima"]}), table := io.BytesIO())
        listing = json.dumps([{"type": "file", "path": self.FILE, "size": 1, "oid": "1"}]).encode()
        routes = {
            "/api/datasets/wikimedia/wikipedia/tree/main/20231101.en": listing,
            f"/datasets/wikimedia/wikipedia/resolve/main/{self.FILE}": table.getvalue(),
        }
        body = routes.get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        for name, value in {"Content-Length": len(body), "ETag": "1" * 40, "X-Repo-Commit": "2" * 40}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET


@pytest.mark.slow
def test_wikipedia_comes_from_the_hub_unless_tfds_has_it_prepared(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        places = {"HF_HOME": str(tmp_path), "TFDS_DATA_DIR": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env = {**os.environ, **places, "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        subprocess.run(
            [sys.executable, "-m", "envs.wikipedia", f"--out={tmp_path}/index"], env=env, cwd=ROOT, check=True
        )
        server.shutdown()
    assert Index.open(tmp_path / "index").search("peru") == ["Peru. Lima"]
