"""A stand-in for the Hugging Face Hub on the loopback interface, for tests that use the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(?:api/(?:models|datasets)/|datasets/)?([^/]+/[^/]+)(?:/([a-z-]+)/([^/]+)/?(.*))?")


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # commit: {path: content}
        self.refs = {}  # (repo_id, branch): commit
        self.dropped_suffix = None  # the connection closes before the body of such a file
        self.requests = []

    def push(self, repo_id, files, branch="main"):
        commit = hashlib.sha1(f"{repo_id}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = self.commits.get(self.refs.get((repo_id, branch)), {}) | files
        self.refs[repo_id, branch] = commit
        return commit


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not match or (match[1], "main") not in self.server.refs:
            return self.reply(404, {}, {"X-Error-Code": "RepoNotFound"})
        repo_id, action, revision, path = match.groups()
        commit = self.server.refs.get((repo_id, revision or "main"), revision)
        if commit not in self.server.commits:
            return self.reply(404, {}, {"X-Error-Code": "RevisionNotFound"})
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        if action in (None, "revision"):
            return self.reply(200, {"id": repo_id, "sha": commit})
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        if action in ("tree", "paths-info"):
            return self.reply(200, entries)
        if path not in files:
            return self.reply(404, {}, headers | {"X-Error-Code": "EntryNotFound"})
        self.reply(200, files[path], headers | {"ETag": hashlib.sha1(files[path]).hexdigest()})

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        is_dropped = self.server.dropped_suffix and self.path.endswith(self.server.dropped_suffix)
        if self.command != "HEAD" and not is_dropped:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(monkeypatch, cache_directory):
    """Point the real clients at a new server and an empty cache."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api

    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        file_template = "/{repo_id}/resolve/{revision}/{filename}"
        for owner, name, value in [
            (constants, "ENDPOINT", server.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + file_template),
            (constants, "HF_HUB_CACHE", str(cache_directory / "hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT),
            (constants, "HF_HUB_DISABLE_TELEMETRY", True),
            (hf_api.api, "endpoint", server.url),
            (datasets.config, "HF_ENDPOINT", server.url),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
            (datasets.config, "HF_DATASETS_CACHE", cache_directory / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", cache_directory / "downloads"),
        ]:
            monkeypatch.setattr(owner, name, value)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", cache_directory / "assets")
        HfFileSystem.clear_instance_cache()
        try:
            yield server
        finally:
            server.shutdown()
