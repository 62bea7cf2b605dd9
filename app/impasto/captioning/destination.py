"""The address of an OpenAI-compatible server, and whether pictures sent there leave the machine."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlsplit

from impasto_system.actions import action
from impasto_system.errors import Refused

EXAMPLE = "http://localhost:11434/v1"
KEY_VARIABLE = "IMPASTO_SERVER_KEY"
# Ollama, even on this machine, passes the requests for a model of such a name on to ollama.com.
_CLOUD_MODEL = re.compile(r":([^/:]*-)?cloud\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class Destination:
    # With no slash at its end.
    url: str
    model: str | None

    @classmethod
    def of(cls, address: str, model: str | None) -> Self:
        """Read an address as people paste it: perhaps with no scheme, no /v1, or a whole route."""
        text = address.strip().strip("\"'<>")
        if re.search("[@?#]", text):
            # The message must not repeat the address.
            raise Refused(
                "The server's address holds a password or a query, which could end up in a log.",
                f"Give the address alone, and any key in the {KEY_VARIABLE} variable.",
            )
        try:
            parts = urlsplit(text if "://" in text else f"//{text}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            host = ""
        if not re.fullmatch(r"[\w.:-]+", host) or parts.scheme not in ("", "http", "https"):
            raise Refused(f"'{text}' is not a server's address.", f"Give one like {EXAMPLE}.")
        # Servers print the address that they listen on, to which Windows cannot connect.
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = parts.scheme or ("http" if port or _is_loopback(host) else "https")
        place = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        path = re.sub(r"(/chat/completions|/models)?/*$", "", parts.path) or "/v1"
        return cls(f"{scheme}://{place}{quote(path, '/%:')}", (model or "").strip() or None)

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def is_local(self) -> bool:
        return _is_loopback(urlsplit(self.url).hostname or "")

    @property
    def leaves_machine(self) -> bool:
        return not self.is_local or bool(_CLOUD_MODEL.search(self.model or ""))

    @property
    def is_small(self) -> bool:
        """Whether the model follows only the plainest instruction, as far as its name tells."""
        return bool(re.search(r"smolvlm.*(256|500)m", self.model or "", re.IGNORECASE))

    @property
    def line(self) -> str:
        """Where the pictures go, in a sentence."""
        if not self.leaves_machine:
            return f"The pictures go to the server at {self.host}, on this computer."
        if self.is_local:
            return f"The pictures leave this computer: Ollama runs {self.model} on ollama.com."
        how = "" if self.url.startswith("https:") else ", unencrypted"
        return f"The pictures leave this computer, and go to {self.host}{how}."

    def require_consent(self, may_upload: bool) -> None:
        if self.leaves_machine and not may_upload:
            allow = action("allow that", "option", "--allow-upload")
            raise Refused(self.line, "None has been sent.", allow)


def _is_loopback(host: str) -> bool:
    # Any other name may resolve to somewhere else tomorrow.
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
