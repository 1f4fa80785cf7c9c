"""The server's settings. `pruner serve` makes a flag and a PRUNER_* variable of each."""

import ipaddress
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator

from pruner.errors import PrunerError
from pruner.recipes.validation import StrictModel

Size = Annotated[ByteSize, Field(gt=0)]
SizeLimit = Literal["max_body", "max_json", "max_output", "max_upload"]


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
    jobs_dir: Path | None = None
    """The folder in which jobs are kept. Without it, jobs are off."""
    allow_hub: bool = False
    """Let a job's input be hf://org/name, which the server then downloads."""
    ray: str | None = None
    """Run jobs on the Ray cluster at this HOST:PORT, or `auto`."""
    ray_cpus: float = Field(default=1, gt=0)
    """The CPUs that a job asks Ray for."""
    max_jobs: int | None = Field(default=None, ge=1)
    """Jobs that run at once. The default is 2, or 256 with --ray."""
    max_queued_jobs: int = Field(default=1000, ge=1)
    """Jobs that wait to run; any more get 503."""
    max_job_minutes: float = Field(default=24 * 60, gt=0)
    """Minutes for which a job may run."""
    max_upload: Size = ByteSize(256 << 30)
    """The size of a job's files together, both as sent and unpacked."""
    max_upload_files: int = Field(default=100_000, ge=1)
    """The number of a job's files, including those inside a .zip."""
    keep_days: float = Field(default=30, gt=0)
    """Days for which a finished job and its result are kept."""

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

    @model_validator(mode="after")
    def _jobs_can_run(self) -> Self:
        if self.jobs_dir is None and (self.ray is not None or self.allow_hub):
            raise ValueError("--ray and --allow-hub are for jobs, which need --jobs-dir FOLDER")
        if self.jobs_dir is not None and sys.platform != "linux":
            raise ValueError("jobs need Linux; on another system, run the container image")
        return self

    @property
    def jobs_at_once(self) -> int:
        return self.max_jobs or (2 if self.ray is None else 256)

    def check_size(self, what: str, size: int, *limits: SizeLimit) -> None:
        """Raise TooLargeError if `size`, in bytes, is over any of the named settings."""
        for name in limits:
            if size > (limit := getattr(self, name)):
                flag = "--" + name.replace("_", "-")
                hint = "; use application/x-npy" if name == "max_json" else ""
                raise TooLargeError(
                    f"{what} is over the limit of {limit.human_readable()} ({flag}){hint}"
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


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
