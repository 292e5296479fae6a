"""One request to one server, and the ways that it can fail.

Chat requests go by aiohttp: the OpenAI SDK's own stack takes several times the CPU, which caps a process near
250 requests per second. The Batch API's few calls go by the SDK.
"""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import aiohttp
import httpx2
from pydantic_core import to_json

from ..core.errors import first_line
from .chat import Json
from .endpoints import Endpoint, proxy_for

if TYPE_CHECKING:
    from openai import AsyncOpenAI

T = TypeVar("T")

CONNECT_SECONDS = 10
_OUT_OF_MONEY_CODES = {
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
}
# Anthropic says this with a 400, and with the code of any other bad request.
_OUT_OF_MONEY_WORDS = re.compile(r"credit balance is too low|reached your specified (?:workspace )?API usage limits")


class NotConnected(Exception):
    """The request never left."""


class ConnectionLost(Exception):
    """The request may have been received, and billed."""


class Garbled(ConnectionLost):
    """The server said that all was well, but sent something other than the API's reply."""


class WebPage(Garbled):
    """A gateway or a login portal answered in the model's place, so nothing was billed."""


class ErrorReply(Exception):
    def __init__(self, status: int, content: bytes, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers
        body: Any = content.decode(errors="replace")
        with suppress(ValueError):
            body = json.loads(body)
        if isinstance(body, list) and body:  # Gemini puts its error in a list.
            body = body[0]
        # OpenAI nests the error; vLLM has not always; FastAPI servers call it `detail`.
        error = body.get("error", body) if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {}
        self.codes = {str(fields.get("code")), str(fields.get("type"))}
        self.parameter = str(fields.get("param") or "")
        super().__init__(" ".join(str(fields.get("message") or fields.get("detail") or error).split()))

    @property
    def is_out_of_money(self) -> bool:
        return self.status == 402 or bool(_OUT_OF_MONEY_CODES & self.codes or _OUT_OF_MONEY_WORDS.search(str(self)))

    @property
    def is_too_large(self) -> bool:
        """One request is over the account's limit for a whole minute, so no waiting would help."""
        return self.status == 429 and "request too large" in str(self).lower()


class Transport:
    """Opens its connections on first use, inside the running loop. It never retries."""

    def __init__(self, url: str, endpoint: Endpoint, timeout: float) -> None:
        self._url, self._endpoint, self._timeout = url, endpoint, timeout
        self._proxy = proxy_for(url)
        authorization = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        # Given with each request: aiohttp would send a session's own headers to the proxy too, unencrypted.
        self._headers = {"Content-Type": "application/json"} | authorization | endpoint.account
        self._session: aiohttp.ClientSession | None = None
        self._sdk: AsyncOpenAI | None = None

    async def chat(self, body: Json) -> bytes:
        self._session = self._session or self._new_session()
        try:
            # A redirect would carry the images to a host that the user never named.
            async with self._session.post(
                "chat/completions", data=to_json(body), headers=self._headers, allow_redirects=False
            ) as response:
                content = await response.read()
        except aiohttp.ClientHttpProxyError as error:
            raise NotConnected(f"the proxy answered {error.status} {error.message}") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NotConnected(first_line(error)) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionLost(first_line(error)) from None
        if response.status != 200:
            raise ErrorReply(response.status, content, response.headers)
        _refuse_web_page(content)
        return content

    async def sdk(self, request: Callable[["AsyncOpenAI"], Awaitable[T]]) -> T:
        import openai

        # Left to itself, the SDK would add the OpenAI account's key and ids from the environment.
        account = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit) | self._endpoint.account
        self._sdk = self._sdk or openai.AsyncOpenAI(
            base_url=self._url,
            api_key=self._endpoint.key or "none",
            default_headers=account,  # type: ignore[arg-type]
            max_retries=0,
            timeout=openai.Timeout(self._timeout, connect=CONNECT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(
                proxy=self._proxy,
                trust_env=False,
                verify=httpx2.create_ssl_context(),
                event_hooks={"response": [_check_sdk_response]},
            ),
        )
        try:
            return await request(self._sdk)
        except openai.APIStatusError as error:
            raise ErrorReply(error.status_code, error.response.content, error.response.headers) from None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, WebPage):
                raise error.__cause__ from None
            if isinstance(error.__cause__, httpx2.ProxyError):
                raise NotConnected(f"the proxy answered {first_line(error.__cause__)}") from None
            never_left = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            raise (NotConnected if never_left else ConnectionLost)(first_line(error.__cause__ or error)) from None

    async def close(self) -> None:
        for client in (self._session, self._sdk):
            if client is not None:
                await client.close()

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            f"{self._url}/",
            proxy=self._proxy,
            # Servers drop an idle connection after 5 s, and a request sent just then would be lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=httpx2.create_ssl_context()),
            timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=CONNECT_SECONDS),
        )


def _refuse_web_page(content: bytes) -> None:
    if re.match(rb"(?:\xef\xbb\xbf)?\s*<", content):
        raise WebPage("it sends a web page")


async def _check_sdk_response(response: httpx2.Response) -> None:
    if response.is_success:
        _refuse_web_page(await response.aread())
