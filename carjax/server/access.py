"""Who may use the server: whoever has its token or, without one, whoever is on this machine."""

import ipaddress
import re
import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from carjax.errors import CarjaxError

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


@dataclass(frozen=True)
class Access:
    token: str | None = None
    public: bool = False  # Whether anyone may use it with no token.

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise CarjaxError("A token is made of ASCII letters, digits and signs, with no space.")
        if self.token and self.public:
            raise CarjaxError("Give a token (--token or CARJAX_TOKEN) or --no-token, not both.")

    def check_address(self, address: str) -> None:
        """Raises if listening on `address` would open the server to others by accident."""
        if not (self.token or self.public or _is_loopback(address)):
            raise CarjaxError(
                f"Other machines can reach {address}, so it needs a token. Set CARJAX_TOKEN or"
                " pass --token, or pass --no-token to let anyone in."
            )

    async def check_request(self, request: Request, credentials: Credentials) -> None:
        if self.token:
            given = credentials.credentials if credentials else ""
            if not secrets.compare_digest(given.encode(), self.token.encode()):
                advice = "Send the server's token, in the header `Authorization: Bearer TOKEN`."
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        # Any web site can point its own name at 127.0.0.1, and so read answers (DNS rebinding).
        elif not self.public and not _is_loopback(request.url.hostname or ""):
            advice = "To serve under another name than localhost, set a token or pass --no-token."
            raise HTTPException(403, advice)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
