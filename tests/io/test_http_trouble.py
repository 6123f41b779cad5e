"""What lies between ptfmt and a web server: failures, signatures, proxies and caches."""

import random
import socket
import ssl
import struct
import threading
import time
import zipfile
from datetime import datetime
from email.utils import formatdate
from ipaddress import ip_address

import numpy as np
import pytest

import ptfmt
from tests.support.archives import tarred, zipped
from tests.support.arrays import same_bits
from tests.support.http_server import Answer, Server, ranged
from tests.support.model import ARRAYS, CLEAN, check, sharded
from tests.support.saving import saved

needs_fsspec = pytest.mark.needs("fsspec")

LARGE = {"w": np.arange(1 << 18).reshape(512, -1)}
SIGNED = "a%2Fb/%7Em%27.pt?sig=a%2Fb%3d%27&who=x+y%20z&list=%5B1%5D&at=1%3A2"


@pytest.fixture
def other():
    with Server() as server:
        yield server
        server.shutdown()


def refusal(status, **headers):
    return Answer(status, {key.replace("_", "-"): value for key, value in headers.items()}, b"")


def hang_up(handler):
    pass


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.rfile.close()
    handler.connection.close()


@pytest.mark.parametrize("mishap", [*map(refusal, (408, 429, 500, 502, 503, 504)), hang_up, reset])
def test_a_passing_failure_is_retried(server, pauses, mishap):
    server.mishaps = [mishap] * 4
    with ptfmt.open(server.url(data=saved(LARGE))) as ck:
        server.mishaps = [mishap] * 4
        assert same_bits(ck["w"][300], LARGE["w"][300])
    assert pauses and not server.mishaps


def test_retries_back_off_and_end(server, pauses):
    server.mishaps = [refusal(503)] * 99
    with pytest.raises(OSError, match=r"503.*after 6 tries.*model\.pt"):
        ptfmt.open(server.url(data=CLEAN))
    assert len(server.targets) == 6 and len(pauses) == 5 and pauses[0] < pauses[2] < pauses[4]
    server.mishaps = [hang_up] * 99
    with pytest.raises(ConnectionError, match=r"closed the connection.*6 tries.*model\.pt"):
        ptfmt.open(server.url())


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_lasting_failure_is_not_retried(server, status):
    server.mishaps = [refusal(status)]
    with pytest.raises(OSError, match=str(status)):
        ptfmt.open(server.url(data=CLEAN))
    assert len(server.targets) == 1


def test_retry_after(server, pauses):
    def by_date(handler):
        handler.send_response_only(503)
        handler.send_header("Retry-After", formatdate(time.time() + 37, usegmt=True))
        handler.end_headers()

    server.mishaps = [refusal(429, Retry_After=120), by_date, refusal(503, Retry_After="soon")]
    check(server.url(data=CLEAN))
    assert pauses[0] == 120 and 20 < pauses[1] <= 37 and len(pauses) == 3
    server.mishaps = [refusal(429, Retry_After=121)]
    with pytest.raises(OSError, match=r"429.*a wait of 121 seconds"):
        ptfmt.open(server.url())


@pytest.mark.parametrize("sent", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nPK"])
def test_a_stall_ends_in_a_time_out(server, sent):
    over = threading.Event()

    def stall(handler):
        handler.wfile.write(sent)
        over.wait(60)

    server.mishaps = [stall]
    with pytest.raises(TimeoutError, match=r"after [\d.]+ seconds.*http://.*model\.pt") as caught:
        ptfmt.open(server.url(data=CLEAN) + "?secret", storage_options={"timeout": 0.2})
    over.set()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("chain", ["", pytest.param("simplecache::", marks=needs_fsspec)])
@pytest.mark.parametrize("how", ["directly", "absolute redirect", "relative redirect"])
def test_a_signed_url_is_sent_as_given(server, how, chain):
    server.files["a/b/~m'.pt"] = CLEAN
    server.redirects["model.pt"] = server.url(SIGNED) if "absolute" in how else f"/{SIGNED}"
    check(chain + server.url(SIGNED if how == "directly" else f"model.pt?{how[0]}"))
    assert {target for target in server.targets if "model" not in target} == {f"/{SIGNED}"}


def test_what_a_request_cannot_hold_is_quoted(server):
    check(server.url("a b/é::50%.pt", CLEAN))
    assert set(server.targets) == {"/a%20b/%C3%A9::50%25.pt"}


def test_redirects_that_lead_nowhere(server):
    server.redirects = {"model.pt": "/model.pt", "other.pt": "file:///absent.pt"}
    with pytest.raises(OSError, match="redirects do not end"):
        ptfmt.open(server.url())
    with pytest.raises(OSError, match="other than an HTTP URL"):
        ptfmt.open(server.url("other.pt"))


@pytest.mark.parametrize("where", ["url", "headers"])
def test_credentials_follow_a_redirect_only_within_their_server(server, other, where):
    server.token = "Basic YTpi"
    server.redirects = {"model.pt": server.url("next"), "next": other.url(data=CLEAN)}
    url = server.url().replace("://", "://a:b@") if where == "url" else server.url()
    headers = {"headers": {"Authorization": server.token}}
    options = {"url": {}, "headers": headers}[where]
    check(url, storage_options=options)
    assert other.credentials == {None}


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_a_proxy_is_chosen_for_each_server(server, other, monkeypatch, variable):
    with Server() as proxy:
        proxy.files["far.pt"] = CLEAN
        server.redirects["model.pt"] = other.url("far.pt")
        monkeypatch.setenv(variable, proxy.url(""))
        monkeypatch.setenv("no_proxy", f"127.0.0.1:{server.server_port}")
        check(server.url())
        proxy.shutdown()
    assert set(proxy.targets) == {other.url("far.pt")} and not other.targets


def test_a_proxy_in_the_options_wins(server, other, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url("").replace("http", "socks5"))
    with pytest.raises(ptfmt.UnsupportedError, match="http_proxy must name an HTTP proxy"):
        ptfmt.open(server.url())
    other.files["model.pt"] = CLEAN
    check(server.url(), storage_options={"proxy": other.url("")})
    assert not server.targets


def test_a_proxy_gets_its_own_password(server, other, monkeypatch):
    def note(handler):
        other.credentials.add(handler.headers["Proxy-Authorization"])

    other.files["model.pt"], other.mishaps = CLEAN, [note]
    monkeypatch.setenv("http_proxy", other.url("").replace("://", "://a:b@"))
    check(server.url())
    assert other.credentials == {"Basic YTpi", None}


@pytest.mark.parametrize("options", [{"client_kwargs": {}}, {"ssl": False}, {"timeout": object()}])
def test_options_that_http_cannot_use_are_named(server, options):
    with pytest.raises(ptfmt.UnsupportedError, match=f"{next(iter(options))}.*takes 'headers'"):
        ptfmt.open(server.url(data=CLEAN), storage_options=options)
    check(server.url(), storage_options={"s3": options, "http": {"timeout": 60}})


def test_a_connection_is_used_again(server):
    ports, server.keeps_alive = set(), True
    server.hook = lambda handler: ports.add(handler.client_address[1])
    check(server.url(data=saved(LARGE)), LARGE)
    assert len(server.targets) > 2 and len(ports) == 1


@pytest.mark.needs("cryptography")
def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    years = datetime(2000, 1, 1), datetime(2100, 1, 1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    certificate = draft.add_extension(hosts, False).sign(key, hashes.SHA256())
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "own.pem").write_bytes(certificate.public_bytes(pem) + secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "own.pem")
    with Server(tls) as secure:
        secure.files["a/b/~m'.pt"] = saved(LARGE)
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            ptfmt.open(secure.url(SIGNED))
        assert "sig=" not in str(caught.value)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
        monkeypatch.setattr("ptfmt._io.http_client._managers", {})
        check(secure.url(SIGNED), LARGE)
        secure.shutdown()
    assert set(secure.targets) == {f"/{SIGNED}"}


def test_a_server_that_is_not_there():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"cannot connect.*model\.pt"):
            ptfmt.open(f"http://127.0.0.1:{unused.getsockname()[1]}/model.pt")


def test_retries_leave_a_seeded_generator_alone(server):
    state, server.mishaps = random.getstate(), [refusal(503)] * 3
    check(server.url(data=CLEAN))
    assert random.getstate() == state


@needs_fsspec
@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors.index.json"])
def test_a_warm_cache_needs_no_server(server, tmp_path, cache, name):
    server.files.update({"model.pt": CLEAN, **sharded()})
    server.token = "key=1"
    url = f"{cache}::{server.url(name)}?key=1"
    options = {cache: {"cache_storage": str(tmp_path)}}
    check(url, storage_options=options)
    server.reset()
    check(url, storage_options=options)
    assert not server.targets and options == {cache: {"cache_storage": str(tmp_path)}}


@needs_fsspec
@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_a_cache_keeps_no_half_download(server, tmp_path, cache):
    url, options = f"{cache}::{server.url()}", {"cache_storage": str(tmp_path)}
    with pytest.raises(FileNotFoundError):
        ptfmt.open(url, storage_options=options)
    server.mishaps = [Answer(200, {"Content-Length": len(CLEAN)}, CLEAN[:500])] * 9
    with pytest.raises(OSError, match=r"model\.pt"):
        ptfmt.open(url, storage_options=options)
    server.reset()
    server.url(data=CLEAN)
    check(url, storage_options=options)


@needs_fsspec
@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
@pytest.mark.parametrize("status", [429, 503])
def test_the_download_into_a_cache_is_retried(server, pauses, tmp_path, cache, status):
    url, options = f"{cache}::{server.url(data=CLEAN)}", {"cache_storage": str(tmp_path)}
    server.mishaps = [ranged(CLEAN, 0, 1), refusal(status), refusal(status)]
    check(url, storage_options=options)
    assert pauses and not server.mishaps


@needs_fsspec
def test_other_ways_through_a_cache(server):
    check("blockcache::" + server.url(data=CLEAN))
    server.url("runs.zip", zipped({"a.pt": CLEAN, "b.pt": b""}))
    check("simplecache::" + server.url("runs.zip/a.pt"))


@needs_fsspec
def test_a_cached_skeleton_cannot_be_filled(server, tmp_path):
    ptfmt.create(ARRAYS, tmp_path / "a.pt")
    with pytest.raises(ptfmt.UnsupportedError):
        ptfmt.open("simplecache::" + server.url(data=(tmp_path / "a.pt").read_bytes()), "r+")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_listing_a_member_fetches_little(server, kind):
    members = {"a.pt": saved(LARGE), "b.pt": CLEAN}
    data = zipped(members, zipfile.ZIP_STORED) if kind == "zip" else tarred(members)
    server.token = "Bearer 1"
    options = {"http": {"headers": {"Authorization": server.token}}}
    url = server.url(f"runs.{kind}", data)
    with ptfmt.open(f"{kind}://a.pt::{url}", storage_options=options) as ck:
        assert list(ck) == ["w"] and server.drain()[1] < len(data) / 8
        assert same_bits(ck["w"][300], LARGE["w"][300])
    with pytest.raises(ptfmt.NotACheckpointError, match=r"no 'c\.pt' in it"):
        ptfmt.open(f"{kind}://c.pt::{url}", storage_options=options)
