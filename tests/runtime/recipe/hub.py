"""A Hugging Face hub on loopback, with as much of its protocol as loading a model or a data set takes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs = {}, {}
        url = f"http://127.0.0.1:{self.server_port}"
        # It is the proxy too, so that no request of the libraries leaves the machine.
        self.env = dict.fromkeys(("HF_ENDPOINT", "http_proxy", "https_proxy"), url)
        self.env |= {"no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    def push(self, name, folder, *refs):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit] = files
        self.refs |= {(name, ref): commit for ref in ("main", commit, *refs)}
        return commit


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if asked := _API.fullmatch(path):
            name, kind, revision, inner = asked.groups()
        elif asked := _FILE.fullmatch(path):
            kind, (name, revision, inner) = "file", asked.groups()
        else:
            return self._send(404)
        if not (commit := self.server.refs.get((name, revision or "main"))):
            return self._send(404, X_Error_Code="RevisionNotFound")
        files = self.server.commits[commit]
        listing = [
            {"type": "file", "path": file, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for file, content in files.items()
        ]
        if kind == "file" and inner in files:
            etag = hashlib.sha1(files[inner]).hexdigest()
            return self._send(200, files[inner], X_Repo_Commit=commit, ETag=f'"{etag}"')
        if inner:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if kind == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            listing = [entry for entry in listing if entry["path"] in wanted]
        about = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self._send(200, json.dumps(listing if kind in ("tree", "paths-info") else about).encode())

    do_HEAD = do_POST = do_GET  # noqa: N815

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
