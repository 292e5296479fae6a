"""Where OpenAI-protocol requests go, and which key may go with them."""

import ipaddress
import re
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ..core.environment import read_environment
from ..core.errors import GproError, UsageError


@dataclass(frozen=True)
class Endpoint:
    """Interchangeable servers. `is_openai` means the account behind OPENAI_API_KEY, not a `--server`."""

    urls: tuple[str, ...]
    key: str | None = field(repr=False)
    is_openai: bool
    account: dict[str, str] = field(default_factory=dict)  # Headers that say whom OpenAI should bill.
    timeout_seconds: float | None = None  # For one request, in place of the usual.

    @property
    def key_variable(self) -> str:
        return "OPENAI_API_KEY" if self.is_openai else "GPRO_SERVER_API_KEY"

    @property
    def hosts(self) -> str:
        return ", ".join(map(host_of, self.urls))

    @property
    def is_on_this_machine(self) -> bool:
        return all(is_loopback(urlsplit(url).hostname or "") for url in self.urls)

    def redact(self, text: str) -> str:
        """Servers sometimes quote the key in an error, and HTTP libraries a proxy's URL with its password."""
        text = re.sub(r"(?<=://)[^/\s]*@", "", text)
        return text.replace(self.key, "[key]") if self.key else text


def host_of(url: str) -> str:
    return urlsplit(url).netloc


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for `url`. It may hold a password, so it is never shown."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    scheme = parts.scheme if parts.scheme in proxies else "all"
    if scheme not in proxies or is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}"
    if not _is_web_address(proxy) or "@" in "".join(urlsplit(proxy)[2:]):  # An unescaped / ? or # ends the host.
        raise GproError(
            f"Cannot use the proxy in {scheme.upper()}_PROXY. Set {parts.scheme.upper()}_PROXY to an HTTP proxy, as "
            f"http://USER:PASSWORD@HOST:PORT with the password percent-encoded, or add {parts.hostname} to NO_PROXY."
        )
    return proxy


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _base_url(url: str) -> str:
    if not _is_web_address(url):
        raise UsageError("Give the server's address as a URL, such as http://localhost:8000/v1.")
    parts = urlsplit(url)
    if parts.username or parts.query:  # Addresses are shown and stored, so they must hold no secret.
        raise UsageError("Leave the password or query out of the server's URL, and set GPRO_SERVER_API_KEY instead.")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()


def server_endpoint(urls: Sequence[str]) -> Endpoint:
    key = read_environment().server_api_key
    return Endpoint(tuple(dict.fromkeys(map(_base_url, urls))), key.get_secret_value().strip() if key else None, False)


def openai_endpoint() -> Endpoint:
    environment = read_environment()
    key = environment.openai_api_key
    ids = {"OpenAI-Organization": environment.openai_organization, "OpenAI-Project": environment.openai_project}
    return Endpoint(
        (_base_url(environment.openai_base_url),),
        key.get_secret_value().strip() if key else None,
        is_openai=True,
        account={header: value for header, value in ids.items() if value},
    )


def require_key(endpoint: Endpoint) -> None:
    if endpoint.is_openai and not endpoint.key:
        raise GproError(
            "This teacher needs a key: set OPENAI_API_KEY. Without one, use --teacher probe, "
            "or your own server with --server URL."
        )
