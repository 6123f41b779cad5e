"""The Hugging Face hub, by a stand-in that signs, expires and limits as the real one does."""

import json
import pickle
import sys
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import same_bits
from tests.support.http_server import Answer, Server
from tests.support.model import CLEAN, check, sharded
from tests.support.saving import saved

OLD, NEW = ({name: np.full(20_000, n, np.float32) for name in "abc"} for n in (1, 2))


class Hub:
    """One repository. Its files come from another server, by a URL that is signed for a range."""

    def __init__(self, server, cdn):
        self.server, self.cdn, self.repository = server, cdn, "org/model"
        self.commits, self.branches = {}, {}
        self.resolved, self.epoch = [], 0
        server.hook, cdn.hook = self._answer, self._check_signature

    def push(self, files, branch="main"):
        commit = self.branches[branch] = f"{len(self.commits):040x}"
        self.commits[commit] = files
        self.cdn.files.update({f"{commit}/{name}": data for name, data in files.items()})

    def _answer(self, handler):
        url = urlsplit(handler.path)
        self.server.credentials.add(handler.headers["Authorization"])
        if self.server.mishaps:
            return None
        kind = self.repository if self.repository.count("/") == 2 else f"models/{self.repository}"
        if url.path.startswith(start := f"/api/{kind}/tree/"):
            return self._list(url, *self._find(url.path.removeprefix(start)))
        commit, name = self._find(url.path.removeprefix(f"/{self.repository}/resolve/"))
        if name not in self.commits.get(commit, ()):
            return Answer(404, {}, b"")
        self.resolved.append(name)
        signature = f"{self.epoch}&{handler.headers.get('Range', 'any')}"
        location = self.cdn.url(f"{commit}/{name}?{signature}")
        return Answer(302, {"Location": location, "X-Repo-Commit": commit}, b"")

    def _find(self, path):
        revision, _, name = path.partition("/")
        return self.branches.get(unquote(revision), revision), unquote(name)

    def _list(self, url, commit, folder):
        """One entry to a page."""
        prefix, entries = folder and f"{folder}/", {}
        for name, data in self.commits.get(commit, {}).items():
            if name.startswith(prefix):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                kind = "directory" if slash else "file"
                entries[first] = {"type": kind, "path": prefix + first, "size": len(data)}
        if not entries:
            return Answer(404, {}, b"")
        page = int(url.query or 0)
        link = {"Link": f'<{url.path}?{page + 1}>; rel="next"'} if page + 1 < len(entries) else {}
        return Answer(200, link, json.dumps([list(entries.values())[page]]).encode())

    def _check_signature(self, handler):
        valid = [f"{self.epoch}&{extent}" for extent in ("any", handler.headers["Range"])]
        return None if urlsplit(handler.path).query in valid else Answer(403, {}, b"")


@pytest.fixture
def hub(server, monkeypatch):
    for name in ("fsspec", "fsspec.core", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("HF_ENDPOINT", server.url(""))
    with Server() as cdn:
        yield Hub(server, cdn)
        cdn.shutdown()


@pytest.mark.parametrize("path", ["", "/", "/a b", "/a b/model.safetensors.index.json"])
@pytest.mark.parametrize("repository", ["org/model", "datasets/org/model"])
def test_a_repository(hub, repository, path):
    hub.repository = repository
    hub.push({("a b/" if "a b" in path else "") + name: data for name, data in sharded().items()})
    check(f"hf://{repository}{path}")


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", "a%2Fb"])
def test_a_revision(hub, revision):
    hub.push({"m.pt": saved(OLD)}, unquote(revision))
    hub.push({"m.pt": saved(NEW)})
    check(f"hf://org/model@{revision}/m.pt", OLD)
    check(f"hf://org/model@{revision}", OLD)


def test_what_is_not_there(hub):
    hub.push({"m.pt": CLEAN})
    with pytest.raises(FileNotFoundError, match=r"hf://org/model/other\.pt"):
        ptfmt.open("hf://org/model/other.pt")
    with pytest.raises(ptfmt.UnsupportedError, match="hf://owner/repository"):
        ptfmt.open("hf://model")
    hub.server.mishaps = [Answer(200, {}, b"<html>")]
    with pytest.raises(OSError, match="not the hub's list"):
        ptfmt.open("hf://org/model")


@pytest.fixture(params=["hf", "http"])
def root(request, hub):
    return "hf://org/model" if request.param == "hf" else hub.server.url("org/model/resolve/main")


def test_a_file_is_resolved_once_and_again_only_when_it_expires(hub, root):
    hub.push({"m.pt": saved(OLD)})
    with ptfmt.open(f"{root}/m.pt", shared=True) as ck:
        assert same_bits(ck["b"].numpy(), OLD["b"]) and same_bits(ck["a"].numpy(), OLD["a"])
        assert len(hub.resolved) == 1 and len(hub.cdn.log) == 4
        hub.push({"m.pt": saved(NEW)})
        hub.epoch += 1
        assert same_bits(ck["c"].numpy(), OLD["c"]) and same_bits(ck["b"].numpy(), OLD["b"])
        assert len(hub.resolved) == 2
        assert same_bits(pickle.loads(pickle.dumps(ck["b"])).numpy(), OLD["b"])


def test_the_threads_of_a_wide_read_resolve_once(hub, root):
    array = np.arange(4 << 20, dtype=np.float32)
    hub.push({"m.pt": saved({"w": array})})
    with ptfmt.open(f"{root}/m.pt") as ck:
        hub.epoch += 1
        assert same_bits(ck["w"].numpy(), array) and len(hub.resolved) == 2


def test_shards_are_of_one_commit(hub, root):
    def push_after_the_index(handler):
        if len(hub.commits) == 1:
            hub.push(sharded(arrays=NEW))

    hub.push(sharded(arrays=OLD))
    hub.cdn.hook = push_after_the_index
    loaded = ptfmt.load(f"{root}/model.safetensors.index.json")
    assert len(hub.commits) == 2 and all(same_bits(loaded[name], OLD[name]) for name in OLD)


def test_the_rate_limit_is_obeyed(hub, root, pauses):
    hub.push({"m.pt": CLEAN})
    hub.server.mishaps = [Answer(429, {"RateLimit": '"resolvers";r=0;t=299'}, b"")]
    ptfmt.load(f"{root}/m.pt")
    assert pauses == [300]
    hub.server.mishaps = [Answer(429, {"RateLimit": '"resolvers";r=0;t=9999'}, b"")]
    with pytest.raises(OSError, match=r"429.*a wait of 10,000 seconds"):
        ptfmt.load(f"{root}/m.pt")


@pytest.mark.parametrize("where", ["options", "variable", "login", "refused", "not implicit"])
def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, tmp_path, where):
    hub.push({"m.pt": CLEAN})
    (tmp_path / "token").write_text("login\n")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    if where != "login":
        monkeypatch.setenv("HF_TOKEN", "variable")
    if where == "not implicit":
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    options = {"token": {"options": "options", "refused": False}.get(where)}
    ptfmt.load("hf://org/model", storage_options=options)
    is_sent = where in ("options", "variable", "login")
    assert hub.server.credentials == {f"Bearer {where}" if is_sent else None}
    assert hub.cdn.credentials == {None}
