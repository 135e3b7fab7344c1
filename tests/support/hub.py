"""A stand-in for the Hugging Face hub on loopback, which the real huggingface_hub talks to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

_ROUTE = re.compile(
    r"/(?:api/models/)?(owner/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)(?:/(.+))?)?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # By repository and by branch, tag or hash.
        self.requests, self.downloads = 0, []
        self.is_down, self.takes_ranges = False, True

    def publish(self, name, folder, *refs):
        """Make the files in `folder` a commit, to which "main" and `refs` point."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _hash(b"".join(files.values()))
        self.commits |= {(name, ref): (commit, files) for ref in ("main", commit, *refs)}
        return commit


@contextlib.contextmanager
def running_hub(monkeypatch, cache):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        hub.requests += 1
        name, kind, revision, file = route.groups() if route else [None] * 4
        if hub.is_down:
            return self._answer(403)
        if name == "owner/gated":
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if (name, revision or "main") not in hub.commits:
            known = (name, "main") in hub.commits
            return self._answer(404, {"X-Error-Code": f"{'Revision' if known else 'Repo'}NotFound"})
        commit, files = hub.commits[name, revision or "main"]
        if kind in ("tree", "paths-info"):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
            listed = [
                {"type": "file", "path": path, "size": len(data), "oid": _hash(data)}
                for path, data in files.items()
                if path in asked.get("paths", files)
            ]
            return self._answer(200, body=json.dumps(listed).encode())
        if kind != "resolve":
            return self._answer(200, body=json.dumps({"id": name, "sha": commit}).encode())
        data = files[file]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(data)}"'}
        if wanted := self.headers["Range"]:
            if not hub.takes_ranges:
                return self._answer(416)
            first, last = map(int, re.findall(r"\d+", wanted))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self._answer(206, headers, data[first : last + 1])
        if self.command == "GET":
            hub.downloads.append(file)
        return self._answer(200, headers, data)

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")


def _hash(data):
    return hashlib.sha1(data).hexdigest()
