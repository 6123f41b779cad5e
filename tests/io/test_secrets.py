"""No password, token or signed query of a URL is in what ptfmt prints, raises or writes."""

import logging
import traceback
import uuid
import zipfile

import numpy as np
import pytest

import ptfmt
from ptfmt._io.locations import as_os_errors
from ptfmt._io.opening import display_name
from tests.support.saving import saved

pytestmark = pytest.mark.needs("fsspec")

SECRET = "hunter2"
MODEL = {"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)}


@pytest.fixture
def folder():
    return f"memory://me:{SECRET}@host/{uuid.uuid4().hex}"


def signed(url):
    return url.replace("://", f"://me:{SECRET}@") + f"?sig={SECRET}.1"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://me:pass@host/m.pt", "ftp://host/m.pt"),
        ("ftp://me@corp.com:p@ss?#:@host:21/m.pt", "ftp://host:21/m.pt"),
        ("s3://key:sec/ret@bucket/m.pt", "s3://bucket/m.pt"),
        ("sftp://me:1234@host/m.pt", "sftp://host/m.pt"),
        ("https://token@host/m.pt?sig=a/b@c", "https://host/m.pt"),
        ("http://host:80?sig=a@b", "http://host:80"),
        ("zip://a.pt::simplecache::https://me:pass@host/r.zip?s=1", None),
        ("http://host:8080/a@b/m.pt", "http://host:8080/a@b/m.pt"),
        ("http://[::1]:80/a@b.pt", "http://[::1]:80/a@b.pt"),
        ("hf://org/repo@main/m.pt", "hf://org/repo@main/m.pt"),
        ("abfs://box@account/m.pt", "abfs://box@account/m.pt"),
        ("runs/me:1@a?b.pt", "runs/me:1@a?b.pt"),
    ],
)
def test_what_a_url_is_called(url, shown):
    assert display_name(url) == (shown or "zip://a.pt::simplecache::https://host/r.zip")


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("state", ["whole", "damaged", "absent"])
@pytest.mark.parametrize("store", ["memory", "http"])
def test_commands(cli, server, folder, store, state, flags):
    import fsspec

    data = {"whole": saved(MODEL), "damaged": saved(MODEL)[:-40], "absent": None}[state]
    if store == "http":
        url = signed(server.url("model.pt", data))
    else:
        url = f"{folder}/model.pt"
        if data is not None:
            fsspec.filesystem("memory").pipe(url, data)
    ptfmt.create({"w": ptfmt.empty(4, "float32")}, "skeleton.pt")
    lines = [
        *([name, url] for name in ("ls", "info", "show", "stats", "verify", "check", "dump")),
        ["show", url, "absent"],
        ["diff", url, url],
        ["diff", "skeleton.pt", url],
        ["convert", url, f"{folder}/new.safetensors", "--max-shard-size", "16"],
        ["convert", url, f"{folder}/new.xyz"],
        ["convert", url, url],
        ["repack", url, f"{folder}/new.pt"],
        ["repack", url, f"{folder}/new.npz"],
        ["repack", url, f"{folder}/saved.pt", "--salvage"],
        ["skeleton", url, "new.pt"],
        ["skeleton", "--like", url, url],
        ["fill", url, "w", url],
        ["fill", "skeleton.pt", "w", url],
        ["finalize", url],
        ["unseal", url, "a"],
        ["info", "m.pt", url, f"--odd={url}"],
        [url],
    ]
    for words in lines:
        result = cli(*words, *flags, status=None)
        assert SECRET not in result.out + result.err, words


def test_tracebacks(server, folder):
    urls = [
        f"{folder}/absent.pt",
        f"zip://a.pt::{folder}/absent.zip",
        f"simplecache::{folder}/absent.pt",
        f"unknown://me:{SECRET}@host/m.pt",
        f"ftp://127.0.0.1:{SECRET}/2@127.0.0.1:{{port}}/m.pt",
        signed(server.url("absent.pt")),
        "simplecache::" + signed(server.url("absent.pt")),
        "tar://a.pt::" + signed(server.url("absent.tgz")),
        "zip://absent.pt::" + signed(server.url("model.zip", saved(MODEL))),
    ]
    for url in urls:
        for attempt in (
            ptfmt.load,
            ptfmt.verify if url.startswith("zip://absent") else ptfmt.check,
        ):
            with pytest.raises((ptfmt.Error, OSError)) as caught:
                attempt(url)
            text = "".join(traceback.format_exception(caught.value)) + repr(caught.value)
            assert SECRET not in text, url


def test_logs(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.redirects["model.pt"] = signed(server.url("next.pt", saved(MODEL)))
    server.mishaps = [lambda handler: None]
    ptfmt.load(signed(server.url("model.pt")))
    assert "Retrying" in caplog.text and "next.pt" in caplog.text and SECRET not in caplog.text


def test_a_token_that_no_header_can_hold(server):
    options = {"headers": {"Authorization": f"Bearer {SECRET}\n"}}
    with pytest.raises(ptfmt.UnsupportedError, match="line break") as caught:
        ptfmt.load(server.url(), storage_options=options)
    assert SECRET not in str(caught.value)


def test_results_and_reprs(server, folder):
    url = signed(server.url("model.pt", saved(MODEL)))
    with ptfmt.open(url) as checkpoint, ptfmt.Writer(f"{folder}/w.pt") as writer:
        results = [checkpoint, checkpoint._repr_html_(), checkpoint["a"].storage, writer]
        results += [ptfmt.verify(url), ptfmt.check(url), ptfmt.diff(url, url)]
        results.append(ptfmt.convert(url, f"{folder}/m.safetensors", max_shard_size=16))
        assert SECRET not in repr(results)


def test_the_top_folder(folder):
    import fsspec

    url = f"{folder}/model.pt?sig={SECRET}.1"
    ptfmt.save(MODEL, url)
    with fsspec.filesystem("memory").open(url) as file:
        assert {name.partition("/")[0] for name in zipfile.ZipFile(file).namelist()} == {"model"}


@pytest.mark.parametrize("password", ["hun/ter2", "hun ter2", "hun@ter2"])
def test_a_password_as_it_was_typed_is_taken_out_of_a_librarys_message(password):
    with pytest.raises(OSError, match=r"reach ftp://host/a\.pt") as caught, as_os_errors("a.pt"):
        raise ConnectionError(f"cannot reach ftp://me:{password}@host/a.pt")
    assert "hun" not in str(caught.value) and "ter2" not in str(caught.value)
