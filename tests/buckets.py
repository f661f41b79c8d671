"""A mock of Google Cloud Storage's JSON API on loopback: gs://NAME is the folder ROOT/NAME."""

import contextlib
import itertools
import json
import os
import re
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE = 7  # Small, so that listings take several pages.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def generation(self, path):
        return self.server.generations.get(path, 1) if path.is_file() else 0

    def metadata(self, bucket, path):
        return {
            "name": path.relative_to(bucket).as_posix(),
            "size": str(path.stat().st_size),
            "generation": str(self.generation(path)),
            "updated": datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(),
        }

    def listing(self, bucket, query):
        files = sorted(f"{top}/{name}" for top, _, names in os.walk(bucket) for name in names)
        files = [file for file in files if file.startswith(f"{bucket}/{query.get('prefix', '')}")]
        end = int(query.get("pageToken", 0)) + PAGE
        more = {"nextPageToken": str(end)} if end < len(files) else {}
        items = [self.metadata(bucket, Path(file)) for file in files[end - PAGE : end]]
        return {"items": items, **more}

    def answer(self):
        assert "Authorization" not in self.headers
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name, key = re.fullmatch(r".*/storage/v1/b/([^/]+)/o/?(.*)", url.path).groups()
        if not (bucket := self.server.root / name).is_dir():
            return self.reply(404)
        if self.command == "GET" and not key:
            return self.reply(200, self.listing(bucket, query))
        key = unquote(key)
        if self.command == "POST":
            assert query["uploadType"] == "multipart"
            boundary = self.headers.get_param("boundary").encode()
            parts = (b"\n" + body).split(b"\n--" + boundary)[1:3]
            header, body = (part.split(b"\n\n", 1)[1] for part in parts)
            key = json.loads(header)["name"]
        path = bucket / key
        if self.command != "POST" and not path.is_file():
            return self.reply(404)
        if int(query.get("ifGenerationMatch", self.generation(path))) != self.generation(path):
            return self.reply(412)
        if self.command == "GET":
            is_media = query.get("alt") == "media"
            return self.reply(200, path.read_bytes() if is_media else self.metadata(bucket, path))
        if self.command == "POST":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(body)
            self.server.generations[path] = next(self.server.counter)
            return self.reply(200, self.metadata(bucket, path))
        path.unlink()
        for folder in path.parents[: key.count("/")]:
            if not any(folder.iterdir()):  # A bucket has no empty folders.
                folder.rmdir()
        return self.reply(204)

    do_GET = do_POST = do_DELETE = answer


@contextlib.contextmanager
def serving(root, monkeypatch):
    """Serves gs://bucket to this process and its children, which then use no credentials."""
    assert os.environ["GCSFS_NO_TELEMETRY"] == "1" and os.environ["NO_GCE_CHECK"] == "true"
    (root / "bucket").mkdir(parents=True)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.generations, server.counter = root, {}, itertools.count(2)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
