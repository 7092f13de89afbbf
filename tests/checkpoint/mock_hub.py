"""A Hugging Face hub on loopback, which serves local folders and notes what was fetched."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT, TOKEN = "a" * 40, "hf_made_up"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.gated, self.private, self.fetched = {}, set(), set(), []

    @property
    def weights_fetched(self):
        return [name for name in self.fetched if name.endswith(".safetensors")]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        owner, model, *rest = [*path.removeprefix("/api/models").split("/")[1:], ""]
        name, given = f"{owner}/{model}", self.headers.get("Authorization")
        known = given == f"Bearer {TOKEN}"
        if name not in hub.repositories or (name in hub.private and not known):
            if given and not known:
                wrong = "Invalid credentials in Authorization header"
                return self.answer(401, b"", {"X-Error-Message": wrong})
            return self.answer(404 if known else 401, b"", {"X-Error-Code": "RepoNotFound"})
        folder = hub.repositories[name]
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        if rest[0] == "tree":
            entries = [
                {"type": "file", "path": file, "size": p.stat().st_size, "oid": _tag(p)}
                for file, p in files.items()
            ]
            return self.answer(200, json.dumps(entries).encode())
        if rest[0] != "resolve":
            about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            return self.answer(200, json.dumps(about).encode())
        if name in hub.gated and not known:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        file = "/".join(rest[2:-1])
        hub.fetched += [file] * (self.command == "GET")
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{_tag(files[file])}"'}
        return self.answer(200, files[file].read_bytes(), headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        """The requests would mix with the commands' output."""


def _tag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@contextmanager
def serving(home, monkeypatch):
    """Points the client at a new hub, with an empty cache and no token."""
    with Hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "cache"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
