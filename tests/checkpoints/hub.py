"""A Hub in memory, behind `huggingface_hub`'s own client and cache. It opens no socket."""

import dataclasses
import hashlib
import importlib
import re
import time
from pathlib import Path

from huggingface_hub import constants, errors

MODEL = "someone/tiny"
COMMIT = "c0ffee00" * 5

# Which package makes the requests depends on huggingface_hub's version.
http = importlib.import_module(errors.HTTPError.__module__.partition(".")[0])


@dataclasses.dataclass
class Hub:
    """Serves `folder` as MODEL. `troubles` maps (method, file) to an error or a response."""

    folder: Path
    troubles: dict = dataclasses.field(default_factory=dict)
    bytes_sent: int = 0

    def answer(self, request):
        if request.url.path.startswith(f"/api/models/{MODEL}/tree/"):
            names = [path.name for path in self.folder.iterdir()]
            files = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
            return http.Response(200, json=files)
        model, _, rest = request.url.path.removeprefix("/").partition("/resolve/")
        name = rest.partition("/")[2]
        trouble = self.troubles.get((request.method, name))
        if isinstance(trouble, Exception):
            raise trouble
        if trouble is not None:
            return trouble
        headers = {"X-Repo-Commit": COMMIT}
        if model != MODEL or not (self.folder / name).exists():
            code = "EntryNotFound" if model == MODEL else "RepoNotFound"
            return http.Response(404, headers={**headers, "X-Error-Code": code})
        content = (self.folder / name).read_bytes()
        headers["ETag"] = hashlib.sha1(content).hexdigest()
        if request.method == "HEAD":
            return http.Response(200, headers={**headers, "Content-Length": str(len(content))})
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            content = content[int(span[1]) : int(span[2]) + 1]
        self.bytes_sent += len(content)
        return http.Response(206 if span else 200, headers=headers, content=content)


def serve(folder, monkeypatch):
    hub = Hub(folder / "model")
    monkeypatch.setattr(http.HTTPTransport, "handle_request", staticmethod(hub.answer))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # Between its retries.
    return hub
