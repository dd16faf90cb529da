"""The parts of the Hugging Face Hub's HTTP interface that downloads and small uploads use, on loopback."""

import base64
import hashlib
import json
import os
import re
import threading
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_UPLOAD = re.compile(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main")
_FOR_USERS = ("/api/whoami-v2", "/api/repos/create", "/api/validate-yaml")
TOKEN = "hf_mock"


class MockHub:
    def __init__(self, home):
        self.revisions, self.gated, self.downloads = {}, set(), []
        # The commit that last changed each file of a model, by the model's and the file's name.
        self.last_commits, self._clock = {}, datetime(2026, 1, 1)
        self.private, self.role = set(), "write"
        # The commit that a model's index names, where a mirror's is ahead of its files.
        self.indexed = {}
        # Requests whose path holds this are answered with "429 Too Many Requests".
        self.limited = None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._home = home
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def environment(self):
        """For a subprocess. The mock is the proxy too, so that no request leaves this machine."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and not k.lower().endswith("_proxy")}
        ours = {"HF_ENDPOINT": self.url, "HF_HOME": str(self._home), "HF_HUB_DISABLE_XET": "1"}
        return {**kept, **ours, "HF_UPDATE_DOWNLOAD_COUNTS": "0", "http_proxy": self.url, "https_proxy": self.url}

    def push(self, kind, name, files, ref="main", title="Upload files"):
        """Commit these files, by name, to a model or a dataset, and return the commit."""
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self._clock += timedelta(seconds=1)
        change = {"id": commit, "title": title, "date": f"{self._clock.isoformat()}.000Z"}
        before = self.revisions.get((kind, name), {}).get(ref, (None, {}))[1]
        self.last_commits |= {(name, file): change for file in files if files[file] != before.get(file)}
        self.revisions.setdefault((kind, name), {}).update({ref: (commit, files), commit: (commit, files)})
        return commit

    def files(self, name):
        return self.revisions["model", name]["main"][1]

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if self.server.hub.limited and self.server.hub.limited in url.path:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self._send(429, b"{}", {"RateLimit": '"api";r=0;t=0'})
        if url.path in _FOR_USERS or _UPLOAD.fullmatch(url.path):
            return self._for_users(url.path)
        if api := _API.fullmatch(url.path):
            kind, name, action, revision, path = api.groups()
        elif file := _FILE.fullmatch(url.path):
            kind, action, (name, revision, path) = "dataset" if file[1] else "model", "resolve", file.groups()[1:]
        else:
            return self._fail(404, "NotFound")
        revisions, path = self.server.hub.revisions.get((kind, name)), unquote(path or "")
        if revisions is None:
            return self._fail(401, "RepoNotFound")
        if (revision or "main") not in revisions:
            return self._fail(404, "RevisionNotFound")
        commit, files = revisions[revision or "main"]
        if action == "resolve":
            return self._file(name, commit, files, path)
        if action in ("tree", "paths-info"):
            return self._listing(name, files, path, parse_qs(url.query))
        siblings = [{"rfilename": file} for file in files]
        commit = self.server.hub.indexed.get(name, commit)
        self._json({"id": name, "sha": commit, "private": name in self.server.hub.private, "siblings": siblings})

    do_HEAD = do_POST = do_GET

    def _for_users(self, path):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._fail(401, "Unauthorized")
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if not (upload := _UPLOAD.fullmatch(path)):
            return self._json({"name": "me", "orgs": [], "auth": {"accessToken": {"role": self.server.hub.role}}})
        if upload[2] == "commit":
            return self._commit(upload[1], map(json.loads, body.splitlines()))
        plan = {"uploadMode": "regular", "shouldIgnore": False}
        # The client leaves out each file whose id is the same.
        ids = {name: _blob_id(content) for name, content in self.server.hub.files(upload[1]).items()}
        paths = [file["path"] for file in json.loads(body)["files"]]
        self._json({"files": [{"path": path, "oid": ids.get(path), **plan} for path in paths]})

    def _create(self, request):
        hub, name = self.server.hub, f"{request['organization']}/{request['name']}"
        exists = ("model", name) in hub.revisions
        if not exists:
            hub.push("model", name, {".gitattributes": b""}, title="initial commit")
            if request.get("private") or request.get("visibility") == "private":
                hub.private.add(name)
        self._send(409 if exists else 200, json.dumps({"url": f"{hub.url}/{name}"}).encode(), {})

    def _commit(self, name, changes):
        hub = self.server.hub
        (head, files), header = hub.revisions["model", name]["main"], next(changes)["value"]
        if header.get("parentCommit", head) != head:
            return self._fail(412, "PreconditionFailed")
        files = dict(files)
        for change in changes:
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        commit = hub.push("model", name, files, title=header["summary"])
        self._json({"commitOid": commit, "commitUrl": f"{hub.url}/{name}/commit/{commit}"})

    def _file(self, name, commit, files, path):
        if name in self.server.hub.gated:
            return self._fail(401, "GatedRepo")
        if path not in files:
            return self._fail(404, "EntryNotFound")
        content, status = files[path], 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_blob_id(content)}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            content, status = content[int(part[1]) : int(part[2] or len(content)) + 1], 206
        if self.command == "GET":
            self.server.hub.downloads.append(path)
        self._send(status, content, headers)

    def _listing(self, repo, files, folder, query):
        entries = {}
        for name, content in files.items():
            entries[name] = {"type": "file", "path": name, "size": len(content), "oid": _blob_id(content)}
            if query.get("expand", [""])[0].lower() == "true":
                entries[name]["lastCommit"] = self.server.hub.last_commits[repo, name]
            while name := name.rpartition("/")[0]:
                entries[name] = {"type": "directory", "path": name, "oid": "0" * 40}
        if self.command == "POST":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self._json([entries[name] for name in wanted if name in entries])
        if folder and entries.get(folder, {}).get("type") != "directory":
            return self._fail(404, "EntryNotFound")
        recursive = query.get("recursive", [""])[0].lower() == "true"
        below = [name for name in entries if not folder or name.startswith(f"{folder}/")]
        self._json([entries[name] for name in below if recursive or name.rpartition("/")[0] == folder])

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _fail(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code})

    def _send(self, status, content, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
