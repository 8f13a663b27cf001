"""A stand-in for the Hub on loopback, with as much of its API as a client needs to make a repository and commit.

Large files arrive through Git LFS or through Xet. Either way the server hashes what it received.
"""

import base64
import hashlib
import http.server
import io
import json
import re
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

TOKEN, READ_TOKEN = "hf_notARealTokenThatWrites", "hf_notARealTokenThatReads"
LARGE_FROM = 50_000
NAME = r"([\w-]+/[\w-]+)"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {".gitattributes": b""}})
    ignored: str | None = None  # a regular expression in place of a .gitignore

    @property
    def head(self):
        return [*self.commits][-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[f"{len(self.commits):040x}"] = self.files | files


class Refusal(Exception):
    """A status, a message and an error code."""


class Hub:
    def __init__(self):
        self.repositories, self.large_files, self.xorbs, self.writes = {}, {}, {}, []
        self.before = lambda step, body: None  # called with the name of the method that will answer
        self.routes = {
            r"POST /api/repos/create": self.create,
            rf"GET /api/models/{NAME}(?:/revision/(\w+))?": self.info,
            rf"(?:GET|HEAD) /{NAME}/resolve/(\w+)/(.+)": self.download,
            rf"POST /api/models/{NAME}/preupload/main": self.preupload,
            rf"POST /api/models/{NAME}/commit/main": self.commit,
            rf"POST /{NAME}\.git/info/lfs/objects/batch": self.lfs_batch,
            r"PUT /lfs": self.lfs_upload,
            rf"GET /api/models/{NAME}/xet-write-token/main": self.xet_token,
            r"POST /cas/v1/xorbs/default/(\w+)": self.xet_chunks,
            r"POST /cas/(?:v1/)?shards": self.xet_shard,
        }

    def answer(self, request, token, body):
        for pattern, step in self.routes.items():
            if found := re.fullmatch(pattern, request):
                self.before(step.__name__, body)
                if request.startswith("POST /api/"):
                    self.writes.append(step.__name__)
                if "/api/" in request and token not in (TOKEN, READ_TOKEN):
                    raise Refusal(401, "Invalid credentials in Authorization header", "")
                if request.startswith("POST /api/") and token != TOKEN:
                    raise Refusal(403, "You must use a write token", "")
                return step(body, *found.groups())
        raise Refusal(404, f"No route for {request}", "")

    def find(self, name):
        if name not in self.repositories:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        return self.repositories[name]

    def create(self, body):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        self.repositories.setdefault(name, Repository(private=asked.get("visibility") == "private"))
        return {"url": f"{self.url}/{name}"}

    def info(self, body, name, revision):
        repository = self.find(name)
        revision = revision if revision in repository.commits else repository.head
        siblings = [
            {"rfilename": path, "size": len(content)}
            | ({"lfs": {"size": len(content), "sha256": sha256(content), "pointerSize": 130}} if large else {})
            for path, content in repository.commits[revision].items()
            for large in [len(content) >= LARGE_FROM]
        ]
        return {"id": name, "sha": revision, "private": repository.private, "siblings": siblings}

    def download(self, body, name, revision, path):
        return self.find(name).commits[revision][path]

    def preupload(self, body, name):
        ignored = self.find(name).ignored
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if file["size"] >= LARGE_FROM else "regular",
                "shouldIgnore": bool(ignored and re.match(ignored, file["path"])),
            }
            for file in json.loads(body)["files"]
        ]
        return {"files": files}

    def commit(self, body, name):
        repository, (header, *lines) = self.find(name), map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repository.head) != repository.head:
            raise Refusal(412, "A commit has happened since", "")
        read = {
            "file": lambda file: base64.b64decode(file["content"]),
            "lfsFile": lambda file: self.large_files[file["oid"]],
        }
        repository.commit({line["value"]["path"]: read[line["key"]](line["value"]) for line in lines})
        return {"commitUrl": f"{self.url}/{name}/commit/{repository.head}", "commitOid": repository.head}

    def lfs_batch(self, body, name):
        upload = {"actions": {"upload": {"href": f"{self.url}/lfs"}}}
        objects = json.loads(body)["objects"]
        return {"objects": [item if item["oid"] in self.large_files else item | upload for item in objects]}

    def lfs_upload(self, body):
        self.large_files[sha256(body)] = body
        return {}

    def xet_token(self, body, name):
        return {"casUrl": f"{self.url}/cas", "accessToken": "xet", "exp": int(time.time()) + 3600}

    def xet_chunks(self, body, key):
        """Each has a header of a version, its length, its compression and its plain length."""
        stream, chunks = io.BytesIO(body), []
        while (header := stream.read(8)) and header[0] == 0:
            assert header[4] == 0, "only random bytes, which are sent uncompressed"
            chunks.append(stream.read(int.from_bytes(header[1:4], "little")))
        self.xorbs[key] = chunks
        return {"was_inserted": True}

    def xet_shard(self, body):
        """Records of 48 bytes: a header, and then for each file a count and the ranges of chunks that make it up."""
        records = (body[start : start + 48] for start in range(48, len(body), 48))
        while (file := next(records))[:32] != b"\xff" * 32:
            flags, count = struct.unpack("<2I", file[32:40])
            content = b""
            for _ in range(count):
                *key, _, _, first, end = struct.unpack("<4Q4I", next(records))
                content += b"".join(self.xorbs["".join(f"{part:016x}" for part in key)][first:end])
            for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):  # proofs, and the client's own SHA-256
                next(records)
            self.large_files[sha256(content)] = content
        return {"result": 1}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, token = self.path.partition("?")[0], self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, headers = 200, {}
        try:
            answer = self.server.hub.answer(f"{self.command} {path}", token, self.read_body())
        except Refusal as refusal:
            status, headers["X-Error-Message"], headers["X-Error-Code"] = refusal.args
            answer = b""
        body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        if revision := re.search(r"/resolve/(\w+)", path):
            headers |= {"X-Repo-Commit": revision[1], "ETag": sha256(body)}
        with suppress(ConnectionError):  # the client was killed
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_PUT = do_GET

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        hub = server.hub = Hub()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()
