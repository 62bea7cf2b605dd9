"""Makes HTTP requests to an OpenAI-compatible server, and explains why one failed."""

import contextlib
import http.client
import json
import os
import ssl
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, wait
from typing import Any

import truststore

from impasto.captioning.destination import EXAMPLE, KEY_VARIABLE, Destination
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Cancelled, Reporter
from impasto_system.retry_after import raise_if_busy, retry_if_busy

# A server may first have to load its model, and may run it on the CPU.
ANSWER_SECONDS = 600
SLOW_SECONDS = 30
_LIST_SECONDS = 20
_POLL_SECONDS = 0.2
_MOST_BYTES = 2**24
_GOES_ON = "Then start again: it goes on where it stopped."
_CHECK_ADDRESS = f"Check the address, which usually ends in /v1, as {EXAMPLE} does."


class Rejected(ImpastoError):
    """The server answered with an error, which may be the request's fault or its own."""

    def __init__(self, host: str, status: int, message: str) -> None:
        super().__init__(f"{host} answered: {message}", f"Look at the server's log. {_GOES_ON}")
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Follow none, since the pictures and the key may go only where the user said."""


class ServerClient:
    def __init__(
        self,
        destination: Destination,
        key: str | None,
        reporter: Reporter,
        cancelled: threading.Event | None = None,
    ) -> None:
        self._cancelled = cancelled or threading.Event()
        self._url, self._host, self._reporter = destination.url, destination.host, reporter
        self._key = (key or os.environ.get(KEY_VARIABLE, "")).strip()
        # Checked here, because http.client would quote a bad header in its error.
        if not (self._key.isascii() and self._key.isprintable()):
            raise Refused("The server's key has characters that no key has.", "Copy it again.")
        # A proxy could read plain HTTP, and carry it off this machine. HTTPS only tunnels through.
        proxy = None if destination.is_local else urllib.request.getproxies().get("https")
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_default_verify_paths()
        self._opener = urllib.request.build_opener(
            _NoRedirects(),
            urllib.request.ProxyHandler({"https": proxy} if proxy else {}),
            urllib.request.HTTPSHandler(context=context),
        )

    def models(self) -> list[str]:
        match self._ask("/models", None, _LIST_SECONDS):
            case {"data": list(models)}:
                return [
                    str(each["id"]) for each in models if isinstance(each, dict) and "id" in each
                ]
            case {"data": None}:  # Ollama, before any model is pulled.
                return []
        raise ImpastoError(f"{self._url} has no list of models.", _CHECK_ADDRESS)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the first choice of a chat completion."""
        match self._ask("/chat/completions", body, ANSWER_SECONDS):
            case {"choices": [{"message": dict()} as choice, *_]}:
                return dict(choice)
        raise Rejected(self._host, 200, "something that is not a chat completion.")

    def _ask(self, route: str, body: dict[str, Any] | None, seconds: float) -> Any:
        headers = {"Content-Type": "application/json", "User-Agent": "Impasto"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + route, content, headers)
        return retry_if_busy(lambda: self._parse(*self._await(request, seconds)), self._reporter)

    def _await(
        self, request: urllib.request.Request, seconds: float
    ) -> tuple[int, http.client.HTTPMessage, bytes]:
        """Make the request on a thread, so that a server that hangs or trickles can be left."""
        outcome: Future[tuple[int, http.client.HTTPMessage, bytes]] = Future()

        def exchange() -> None:
            try:
                try:
                    response = self._opener.open(request, timeout=2 * seconds)
                except urllib.error.HTTPError as error:
                    response = error
                with response:
                    outcome.set_result(
                        (response.status, response.headers, response.read(_MOST_BYTES))
                    )
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        began = time.monotonic()
        while not wait([outcome], _POLL_SECONDS).done:
            if self._cancelled.is_set():
                raise Cancelled
            if (waited := time.monotonic() - began) > seconds:
                cause = f"{self._host} gave no answer in {seconds:g} s."
                raise ImpastoError(cause, f"Restart it, or choose a smaller model. {_GOES_ON}")
            if waited > SLOW_SECONDS:
                self._reporter.progress(f"Waiting for {self._host}, which is slow")
        try:
            return outcome.result()
        except (OSError, http.client.HTTPException) as error:
            raise self._unreachable(getattr(error, "reason", None) or error) from None

    def _unreachable(self, reason: object) -> ImpastoError:
        if isinstance(reason, ConnectionRefusedError):
            cause = f"No server is running at {self._host}."
            return ImpastoError(cause, f"Start it, or check the address. {_GOES_ON}")
        why = self._quoted(getattr(reason, "strerror", None) or reason)
        cause = f"The connection to {self._host} failed: {why}"
        return ImpastoError(cause, f"Check the address, and that the server runs. {_GOES_ON}")

    def _parse(self, status: int, headers: http.client.HTTPMessage, content: bytes) -> Any:
        host = self._host
        raise_if_busy(host, status, headers.get("Retry-After"), headers.get("Date"))
        if 300 <= status < 400:
            target = self._quoted(headers.get("Location", "").partition("?")[0])
            cause = f"{host} redirects, which is not followed. It points to {target}"
            raise Refused(cause, "If you trust that address, give it as the server.")
        if status in (401, 403):
            cause = f"{host} refused the key." if self._key else f"{host} asks for a key."
            raise Refused(cause, f"Give its key in the window, or in the {KEY_VARIABLE} variable.")
        answer = None
        with contextlib.suppress(ValueError, RecursionError):
            answer = json.loads(content)
        match answer:
            # LM Studio sends its errors with status 200, and some of them as plain strings.
            case {"error": {"message": message}} | {"error": str(message)} | {"detail": message}:
                if status == 503 and message == "Loading model":  # From llama.cpp.
                    raise_if_busy(host, status, "1", None)
                raise Rejected(host, status, self._quoted(message))
            case dict() if status == 200:
                return answer
        if status == 200 or status in (404, 405):
            what = "a web page" if content.lstrip().startswith(b"<") else "no JSON"
            what = what if status == 200 else f"HTTP {status}"
            cause = f"{self._url} is not an OpenAI-compatible server: it answered with {what}."
            raise ImpastoError(cause, _CHECK_ADDRESS)
        raise Rejected(host, status, f"HTTP {status}.")

    def _quoted(self, said: object) -> str:
        """Shorten what a server said, and hide the key in it."""
        return " ".join(self.without_key(str(said)).split())[:300].rstrip(".") + "."

    def without_key(self, text: str) -> str:
        # A short key, such as "x" for a server that wants any, would match ordinary words.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text
