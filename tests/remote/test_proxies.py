"""Chat requests and the Batch API's calls go by different HTTP libraries, which must treat a proxy alike."""

import asyncio
import base64
import os
import socket

import pytest

from gpro_data import GproError
from gpro_data.remote.client import ChatClient
from gpro_data.remote.endpoints import Endpoint
from support.chat_server import completion
from support.proxy_server import HOST, ProxyServer, write_certificate

pytestmark = [pytest.mark.usefixtures("impatient"), pytest.mark.parametrize("stack", ["chat", "batch"])]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def server(serve, monkeypatch, certificate):
    """Every name leads to loopback, so that a request that misses the proxy still stays on this machine."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    resolve = socket.getaddrinfo
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *rest, **options: resolve("127.0.0.1", *rest, **options))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    return serve(lambda request: completion("4"))


@pytest.fixture
def proxy_to(certificate, request):
    def start(server, **options):
        proxy = ProxyServer(server, certificate, **options)
        request.addfinalizer(proxy.close)
        return proxy

    return start


def send(stack, server, origin=f"https://{HOST}"):
    endpoint = Endpoint((f"{origin}:{server.port}/v1",), "sk-secret", True, {"OpenAI-Project": "project-secret"})

    async def request():
        async with ChatClient(endpoint, 1) as client:
            await (client.complete({}, {}) if stack == "chat" else client.call(lambda api: api.batches.retrieve("b")))

    asyncio.run(request())


@pytest.mark.parametrize(
    ("variable", "scheme"), [("HTTPS_PROXY", "http://"), ("ALL_PROXY", "http://"), ("https_proxy", "")]
)
def test_the_proxy_is_used_and_sees_nothing_of_the_account(stack, server, proxy_to, monkeypatch, variable, scheme):
    proxy = proxy_to(server)
    monkeypatch.setenv(variable, scheme + proxy.address)
    send(stack, server)
    assert len(proxy.seen) == 1 and "secret" not in str(proxy.seen)
    (headers,) = (request.headers for request in server.requests)
    assert (headers["authorization"], headers["openai-project"]) == ("Bearer sk-secret", "project-secret")


def test_a_proxys_password_goes_to_the_proxy_and_into_no_message(stack, server, proxy_to, monkeypatch, caplog):
    proxy = proxy_to(server, status=407)
    monkeypatch.setenv("HTTPS_PROXY", f"http://ada:hunter%402@{proxy.address}")
    with pytest.raises(GproError) as raised:
        send(stack, server)
    assert "hunter" not in f"{raised.value} {caplog.text}" and "the proxy answered 407" in str(raised.value)
    assert proxy.seen[0]["proxy-authorization"] == f"Basic {base64.b64encode(b'ada:hunter@2').decode()}"


@pytest.mark.parametrize("form", ["socks5://ada:hunter2@{}", "http://ada:hunter#2@{}", "http://ada:12/hunter@{}"])
def test_a_proxy_that_cannot_be_used_is_not_gone_around(stack, server, proxy_to, monkeypatch, form):
    monkeypatch.setenv("ALL_PROXY", form.format(proxy_to(server).address))
    with pytest.raises(GproError, match="Cannot use the proxy in ALL_PROXY") as raised:
        send(stack, server)
    assert "hunter" not in str(raised.value)


@pytest.mark.parametrize("host", ["127.0.0.1", HOST])
def test_this_machine_and_no_proxy_hosts_are_reached_directly(stack, server, proxy_to, monkeypatch, host):
    monkeypatch.setenv("ALL_PROXY", f"http://{proxy_to(server).address}")
    monkeypatch.setenv("NO_PROXY", HOST)
    send(stack, server, f"http://{host}")
    assert len(server.requests) == 1
