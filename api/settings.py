"""The server's settings. `pruner serve` makes a flag and a PRUNER_* variable of each."""

import ipaddress
import math
import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator

from pruner.errors import PrunerError
from pruner.recipes.validation import StrictModel

Size = Annotated[ByteSize, Field(gt=0)]
SizeLimit = Literal["max_body", "max_json", "max_output"]


class TooLargeError(PrunerError):
    """A request, or its reply, is past a limit."""


class Settings(StrictModel):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 picks a free one."""
    api_token: SecretStr | None = None
    """The bearer token that every route but /healthz needs."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback even without PRUNER_API_TOKEN."""
    access_log: bool = True
    """Print a line for each request."""
    workers: int = Field(default=2, ge=1)
    """Requests that compute at once."""
    max_requests: int = Field(default=16, ge=1)
    """Requests in progress at once; any more get 503."""
    transfer_timeout: float = Field(default=120, gt=0)
    """Seconds for a client to send its body, and again to read the reply."""
    max_body: Size = ByteSize(1 << 30)
    """The largest body or upload, both as sent and decompressed."""
    max_json: Size = ByteSize(32 << 20)
    """The largest JSON body, and the largest tensor that a JSON reply may hold."""
    max_output: Size = ByteSize(1 << 30)
    """The largest tensor or checkpoint in a reply."""
    max_rank: int = Field(default=8, ge=1, le=16)
    """The most axes of a tensor, and so the deepest nesting of its lists."""
    max_compilations: int = Field(default=256, ge=0)
    """XLA programs to keep; further shapes run as a shape-generic graph."""

    @field_validator("api_token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr) -> SecretStr:
        text = token.get_secret_value().strip()  # A secret from a file ends in a newline.
        if not re.fullmatch(r"[!-~]+", text):
            raise ValueError("PRUNER_API_TOKEN must be printable ASCII without spaces, not empty")
        return SecretStr(text)

    @model_validator(mode="after")
    def _not_exposed_by_accident(self) -> Self:
        if not (_is_loopback(self.host) or self.api_token or self.allow_unauthenticated):
            raise ValueError(
                f"other machines can reach host {self.host!r}; "
                "set PRUNER_API_TOKEN, or pass --allow-unauthenticated"
            )
        return self

    def check_size(self, what: str, size: int, *limits: SizeLimit) -> None:
        """Raise TooLargeError if `size`, in bytes, is over any of the named settings."""
        for name in limits:
            limit = getattr(self, name)
            if size > limit:
                hint = "; use application/x-npy" if name == "max_json" else ""
                raise TooLargeError(
                    f"{what} is over the limit of {limit.human_readable()} ({flag(name)}){hint}"
                )

    def check_rank(self, what: str, rank: int) -> None:
        if rank > self.max_rank:
            raise PrunerError(
                f"{what} has more than {self.max_rank} axes or levels of nesting (--max-rank)"
            )

    def check_tensor(
        self, what: str, shape: Sequence[int], itemsize: int, *limits: SizeLimit
    ) -> None:
        self.check_rank(what, len(shape))
        # An empty axis counts as 1: the others still cost indices, and brackets in JSON.
        size = itemsize * math.prod(max(length, 1) for length in shape)
        self.check_size(f"{what}, of shape {list(shape)},", size, *limits)


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
