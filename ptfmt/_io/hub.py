"""The Hugging Face hub: what an hf:// URL is on the web, and which commit is being read."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from .._errors import UnsupportedError
from .locations import Location
from .source import folder_error

BUCKETS = "hf://buckets/"  # They have no commits, and are listed by `huggingface_hub`.

_URL = re.compile(
    r"hf://(?:(?P<kind>models|datasets|spaces|kernels|buckets)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_REVISION = re.compile(r"^[^?]*?/(?:resolve|tree)/(?P<revision>[^/?]+)")


def file_of(location: Location) -> Location:
    kind, repo, revision, path = _parts(location)
    if not path or location.url.endswith("/"):
        raise folder_error(location.name)
    prefix = "" if kind == "models" else f"{kind}/"
    inside = path if kind == "buckets" else f"{revision}/{path}"
    return _on_the_web(location, f"{prefix}{repo}/resolve/{inside}")


def listing_of(location: Location) -> Location:
    kind, repo, revision, path = _parts(location)
    return _on_the_web(location, f"api/{kind}/{repo}/tree/{revision}/{path}".rstrip("/"))


def is_resolver(url: str) -> bool:
    """Whether a URL has the form of a file on the hub, or on a mirror of it."""
    return "/resolve/" in urlsplit(url).path


def note_commit(url: str, headers: Mapping[str, str], commits: dict[str, str]) -> None:
    """Keep the commit that a revision first stood for, since a branch may move."""
    found, commit = _REVISION.match(url), headers.get("x-repo-commit", "")
    if found and re.fullmatch("[0-9a-f]{40,64}", commit):
        commits.setdefault(found["revision"], commit)


def at_commit(url: str, commits: dict[str, str]) -> str:
    found = _REVISION.match(url)
    if found is None or found["revision"] not in commits:
        return url
    return url[: found.start("revision")] + commits[found["revision"]] + url[found.end() :]


def _parts(location: Location) -> tuple[str, str, str, str]:
    found = _URL.fullmatch(location.url)
    if found is None:
        advice = "write hf://owner/repository/file, or hf://owner/repository@revision/file"
        raise UnsupportedError("this names no repository", advice=advice, file=location.name)
    revision = quote(unquote(found["revision"] or "main"), safe="")
    path = quote((found["path"] or "").strip("/"), errors="surrogateescape")
    return found["kind"] or "models", quote(found["repo"]), revision, path


def _on_the_web(location: Location, path: str) -> Location:
    given = location.own_options()
    endpoint = given.get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    options = {key: given[key] for key in given.keys() & {"headers", "proxy", "timeout"}}
    token = given.get("token")
    disabled = os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper()
    if token is True or (token is None and disabled not in ("1", "ON", "YES", "TRUE")):
        token = _saved_token()
    if token:
        options["headers"] = {"Authorization": f"Bearer {token}", **options.get("headers", {})}
    url = at_commit(f"{endpoint.rstrip('/')}/{path}", location.commits)
    return replace(location, url=url, options=options)


def _saved_token() -> str:
    """From where `hf auth login` and the hub's other clients keep it."""
    variables = os.environ
    token = variables.get("HF_TOKEN") or variables.get("HUGGING_FACE_HUB_TOKEN") or ""
    if not token.strip():
        home = variables.get(
            "HF_HOME", f"{variables.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
        )
        path = os.path.expanduser(variables.get("HF_TOKEN_PATH", f"{home}/token"))
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            token = Path(path).read_text(encoding="utf-8")
    return token.strip()
