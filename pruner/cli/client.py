"""An HTTP client for one job, which repeats its requests until a restarting server answers."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

import httpx
from pydantic import ValidationError

from pruner.api.jobs.records import JOBS_PATH, Job
from pruner.errors import PrunerError
from pruner.reporting.progress import Progress

Result = TypeVar("Result")
Uploads = Callable[[], Mapping[str, Iterable[bytes]]]
"""Returns the content of each file by its name, afresh for each try."""

FIRST_CONTACT_SECONDS = 20
OUTAGE_SECONDS = 3600
_UNPACKING_SECONDS = 1800  # From the end of an upload to the reply.
_UNAVAILABLE = (502, 503, 504)  # The queue is full, or a proxy cannot reach the server.


class JobClient:
    """The client chooses the job's id, so a repeated request cannot make a second job."""

    def __init__(self, server: str, progress: Progress) -> None:
        self._server, self._progress = server.rstrip("/"), progress
        self._id = uuid4().hex
        self.url = f"{self._server}{JOBS_PATH}/{self._id}"
        self._patience, self._submitted = FIRST_CONTACT_SECONDS, False
        try:
            url = httpx.URL(server)
        except httpx.InvalidURL:
            url = httpx.URL()
        if not (url.scheme in ("http", "https") and url.host):
            raise PrunerError(f"--server needs a URL such as http://HOST:8000, got {server!r}")
        self._http = httpx.Client(timeout=httpx.Timeout(120, connect=10))
        if token := os.environ.get("PRUNER_API_TOKEN", "").strip():
            self._http.headers.update({b"Authorization": b"Bearer " + os.fsencode(token)})

    def close(self) -> None:
        self._http.close()

    def submit(self, recipe: bytes, uploads: Uploads, dry_run: bool) -> None:
        def send() -> None:
            # Asking first finds a wrong token, or a server without jobs, before any upload.
            response = self._http.get(self.url)
            if not (response.status_code == 404 and self._id in response.text):
                self._checked(response)
                return
            self._patience = OUTAGE_SECONDS
            response = self._http.post(
                self._server + JOBS_PATH,
                params={"id": self._id, "dry_run": dry_run},
                headers={"Content-Type": f"multipart/form-data; boundary={self._id}"},
                content=_form(self._id, recipe, uploads()),
                timeout=httpx.Timeout(120, connect=10, read=_UNPACKING_SECONDS),
            )
            self._checked(response)

        self._retrying(send)
        self._submitted = True

    def wait(self) -> Job:
        """Show the job's progress until it has finished, and return it."""
        while True:
            response = self._retrying(lambda: self._checked(self._http.get(self.url)))
            try:
                job = Job.model_validate_json(response.content)
            except ValidationError:
                raise PrunerError(f"{self.url} is no job that this release can read") from None
            if job.finished:
                return job
            self._progress.begin(job.stage or "Queued")
            self._progress.update(job.done, job.total)
            time.sleep(0.25)

    def download(self, name: str, path: Path) -> None:
        def receive() -> None:
            with self._http.stream("GET", f"{self.url}/{name}") as response:
                size = int(self._checked(response).headers.get("Content-Length", 0))
                self._progress.begin("Downloading")
                with path.open("wb") as file:
                    for chunk in response.iter_bytes():
                        file.write(chunk)
                        self._progress.update(response.num_bytes_downloaded, size)

        self._retrying(receive)

    def delete(self) -> bool:
        """Try once to delete the job, and return whether it is gone."""
        with suppress(httpx.HTTPError):
            return self._http.delete(self.url, timeout=10).status_code in (204, 404)
        return not self._submitted

    def _retrying(self, request: Callable[[], Result]) -> Result:
        waited = 0  # Counted in pauses, since a laptop's clock may go on while it sleeps.
        while True:
            try:
                return request()
            except httpx.HTTPError as error:
                cause = str(error) or type(error).__name__
                headers = error.response.headers if hasattr(error, "response") else {}
            self._progress.begin("Waiting for the server")
            if (pause := headers.get("Retry-After", "")).isdecimal():
                time.sleep(max(1, int(pause)))  # The server is up, so this is no outage.
            elif (waited := waited + 1) < self._patience:
                time.sleep(1)
            else:
                kept = f"; the job is still at {self.url}" * self._submitted
                raise PrunerError(f"{self._server} cannot be reached ({cause}){kept}")

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        status = f"{response.status_code} {response.reason_phrase}"
        if response.status_code in _UNAVAILABLE:
            raise httpx.HTTPStatusError(status, request=response.request, response=response)
        if response.status_code == 401:
            raise PrunerError(f"{self._server} needs its token in the variable PRUNER_API_TOKEN")
        response.read()
        try:
            detail = str(response.json()["detail"])
        except (ValueError, LookupError, TypeError):
            detail = status
        raise PrunerError(detail if response.status_code == 422 else f"{self._server}: {detail}")


def _form(boundary: str, recipe: bytes, files: Mapping[str, Iterable[bytes]]) -> Iterator[bytes]:
    """Yield a multipart body. httpx makes one only of files, and ours are zipped as they go."""
    start = f"--{boundary}\r\nContent-Disposition: form-data; name="
    yield f'{start}"recipe"\r\n\r\n'.encode() + recipe
    for name, chunks in files.items():
        yield f'\r\n{start}"file"; filename="{name}"\r\n\r\n'.encode()
        yield from chunks
    yield f"\r\n--{boundary}--\r\n".encode()
