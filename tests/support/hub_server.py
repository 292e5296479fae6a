"""Enough of the Hugging Face hub's HTTP API, on loopback, to serve data sets and models from folders."""

import hashlib
import re
from urllib.parse import parse_qs, unquote, urlsplit

from .chat_server import Response

COMMIT = "c" * 40


def hub(repositories, broken_xet=False):
    """A `respond` function for ChatServer. `repositories` maps an id to its folder.

    With `broken_xet`, large kinds of file are said to be in Xet storage, which is this server too, and fails.
    """

    def entry(folder, path):
        name = path.relative_to(folder).as_posix()
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": COMMIT}
        return {
            "type": "file",
            "path": name,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
            "size": path.stat().st_size,
        }

    def missing(code):
        return Response({"error": code}, 404, {"X-Error-Code": code, "X-Repo-Commit": COMMIT})

    def respond(request):
        url = urlsplit(request.path)
        origin = f"http://{request.headers['host']}"
        if url.path == "/xet-token" or "/xet-read-token/" in url.path:
            access = {"X-Xet-Cas-Url": f"{origin}/xet", "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**32}
            return Response({"casUrl": f"{origin}/xet", "accessToken": "t", "exp": 2**32}, headers=access)
        if url.path.startswith("/xet/"):
            return Response({}, 400)
        found = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", unquote(url.path)
        )
        if not found or found[1] not in repositories:
            return missing("RepoNotFound")
        folder, action = repositories[found[1]], found[2]
        path = folder / (found[3] or "")
        if action in (None, "revision"):
            files = [{"rfilename": entry(folder, file)["path"]} for file in folder.rglob("*") if file.is_file()]
            return Response({"id": found[1], "sha": COMMIT, "siblings": files})
        if action == "paths-info":
            paths = [folder / name for name in parse_qs(request.content.decode())["paths"]]
            return Response([entry(folder, path) for path in paths if path.exists()])
        if action == "tree" and path.is_dir():
            listed = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
            return Response([entry(folder, each) for each in listed])
        if action == "resolve" and path.is_file():
            headers = {"X-Repo-Commit": COMMIT, "ETag": entry(folder, path)["oid"]}
            if broken_xet and path.suffix in (".safetensors", ".parquet", ".zip", ".tar"):
                headers |= {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": f"{origin}/xet-token"}
            return Response(path.read_bytes(), 200, headers)
        return missing("EntryNotFound")

    return respond
