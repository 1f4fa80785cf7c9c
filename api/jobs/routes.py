"""The routes under /v1/jobs."""

import asyncio
import base64
import hashlib
import os
import re
import shutil
from contextlib import closing, suppress
from datetime import UTC, datetime
from importlib.resources import files
from itertools import chain
from pathlib import Path
from uuid import uuid4

import orjson
from fastapi import HTTPException, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import Field
from starlette.requests import ClientDisconnect

from pruner.api.body import content_type, read_body
from pruner.api.jobs.form import JobForm, upload_errors
from pruner.api.jobs.queue import JobQueue
from pruner.api.jobs.records import JOBS_PATH, OUTPUT, PAGE, REPORT, RESULT, JobRecord
from pruner.api.json_format import JSON
from pruner.api.prune_route import FILE, FORM
from pruner.api.settings import Settings
from pruner.formats.stored_array import CHUNK_BYTES
from pruner.recipes.validation import StrictModel, shorten

ZIP = "application/zip"


class JobQuery(StrictModel):
    dry_run: bool = False
    """Only report the plan, and write no output."""
    id: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")
    """An id of your choice, in 32 hex digits. A repeated request then makes no second job."""


class _Download(FileResponse):
    chunk_size = CHUNK_BYTES


class JobRoutes:
    """Methods that read the disk are not `async`, so FastAPI calls them in a thread."""

    def __init__(self, settings: Settings, queue: JobQueue | None) -> None:
        self._settings, self._optional_queue = settings, queue
        self._page_policy = _page_policy()

    @property
    def _queue(self) -> JobQueue:
        if self._optional_queue is None:
            raise HTTPException(404, "jobs are off; start `pruner serve` with --jobs-dir FOLDER")
        return self._optional_queue

    async def create_job(self, request: Request) -> Response:
        queue, query = self._queue, JobQuery.checked(dict(request.query_params), context="query")
        record = queue.find(query.id or "") or await self._receive(request, query)
        location = {"Location": f"{JOBS_PATH}/{record.id}"}
        return Response(self._as_json(record), 202, location, JSON)

    def list_jobs(self) -> Response:
        # One job at a time, since each report can take a megabyte.
        jobs = enumerate(map(self._as_json, self._queue.records()))
        items = (b"," + job if number else job for number, job in jobs)
        return StreamingResponse(chain([b"["], items, [b"]"]), media_type=JSON)

    def get_job(self, id: str) -> Response:
        return Response(self._as_json(self._find(id)), media_type=JSON)

    def get_job_output(self, id: str) -> Response:
        path, record = self._result_file(id, OUTPUT), self._find(id)
        if record.output_kind == "file":
            return _Download(path, media_type=FILE, filename=record.output)
        return _Download(path, media_type=ZIP, filename=f"{record.output}.zip")

    def get_job_page(self, id: str) -> Response:
        headers = {"Content-Security-Policy": self._page_policy}
        return _Download(self._result_file(id, PAGE), headers=headers, media_type="text/html")

    def delete_job(self, id: str) -> Response:
        self._queue.remove(self._find(id).id)
        return Response(status_code=204)

    async def _receive(self, request: Request, query: JobQuery) -> JobRecord:
        content_type(request, FORM)
        chunks = read_body(request, self._settings, "max_upload")
        self._queue.check_room()
        folder = self._queue.store.temporary_path()
        try:
            with upload_errors():
                form = JobForm(
                    request.headers["content-type"], folder, self._settings, query.dry_run
                )
                with closing(form):
                    async for chunk in chunks:
                        await asyncio.to_thread(form.write, chunk)
                    recipe = await asyncio.to_thread(form.finish)
                if await request.is_disconnected():  # Nobody would learn of the job.
                    raise ClientDisconnect
                record = JobRecord(
                    id=query.id or uuid4().hex,
                    output=recipe.output and Path(os.path.normpath(recipe.output)).name,
                    dry_run=query.dry_run,
                    created=datetime.now(UTC),
                )
                return await asyncio.to_thread(self._queue.add, record, folder)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _find(self, job_id: str) -> JobRecord:
        if record := self._queue.find(job_id):
            return record
        raise HTTPException(404, f"there is no job {shorten(job_id)}")

    def _result_file(self, job_id: str, name: str) -> Path:
        record = self._find(job_id)
        if record.state != "succeeded":
            cause = f"failed: {record.error}" if record.error else f"is still {record.state}"
            raise HTTPException(409, f"the job has no result, as it {cause}")
        if not (path := self._queue.store.folder / record.id / RESULT / name).is_file():
            raise HTTPException(
                404, f"the job has no {name}" + "; it is a dry run" * record.dry_run
            )
        return path

    def _as_json(self, record: JobRecord) -> bytes:
        """Return a job with its report, which is sent as it was stored."""
        report = None
        if record.state == "succeeded":
            with suppress(FileNotFoundError):  # It has just been deleted.
                report = orjson.Fragment(
                    (self._queue.store.folder / record.id / RESULT / REPORT).read_bytes()
                )
        return orjson.dumps({**record.model_dump(mode="json"), "report": report})


def _page_policy() -> str:
    """Return a Content-Security-Policy that lets the report run its own script and no other."""
    template = files("pruner.reporting").joinpath("report.html.jinja").read_text("utf-8")
    scripts = re.findall("<script>(.*?)</script>", template, re.DOTALL)
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        "sandbox allow-scripts; default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src {allowed}"
    )
