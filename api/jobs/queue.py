"""Runs the accepted jobs in order, and records what becomes of each."""

import logging
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge

from pruner.api.jobs.processes import run_here, run_on_ray
from pruner.api.jobs.records import RESULT, STATES, Attempt, JobRecord, JobStatus
from pruner.api.jobs.sandbox import landlock_version
from pruner.api.jobs.store import JobStore, sync_tree
from pruner.api.settings import Settings
from pruner.workflows.shards.cluster import ray_workers

MAX_CRASHES = 5
MAX_INTERRUPTIONS = 10  # A job that exhausts a container's memory takes the server with it.
_DAY = 24 * 60 * 60
_NO_SANDBOX = (
    "Workers are not confined to their jobs' folders, as this system lacks Landlock "
    "(Linux 5.19 or later). See docs/jobs.md."
)

logger = logging.getLogger(__name__)


@dataclass
class _Entry:
    record: JobRecord
    stop: threading.Event = field(default_factory=threading.Event)
    future: Future[None] | None = None

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)


class JobQueue:
    """A thread of the pool waits on each running job. Progress is kept only in memory."""

    def __init__(self, folder: Path, settings: Settings, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._entries: dict[str, _Entry] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._add_metrics(registry)
        with ExitStack() as stack:
            self.store = stack.enter_context(closing(JobStore(folder)))
            if settings.ray is not None:
                stack.enter_context(ray_workers(settings.ray))
            if not landlock_version():
                logger.warning(_NO_SANDBOX)
            self._pool = ThreadPoolExecutor(settings.jobs_at_once, thread_name_prefix="job")
            stack.callback(self._stop_all)
            for record in sorted(self.store.records(), key=lambda record: record.created):
                self._recover(record)
            threading.Thread(target=self._remove_expired, name="expiry", daemon=True).start()
            self.close = stack.pop_all().close

    def records(self) -> list[JobRecord]:
        return [entry.record for entry in list(self._entries.values())]

    def find(self, job_id: str) -> JobRecord | None:
        return entry.record if (entry := self._entries.get(job_id)) else None

    def check_room(self) -> None:
        if self._count("queued") >= (limit := self._settings.max_queued_jobs):
            cause = f"the queue is full, with {limit} jobs (--max-queued-jobs); try again"
            raise HTTPException(503, cause, {"Retry-After": "10"})

    def add(self, record: JobRecord, uploaded: Path) -> JobRecord:
        """Store and queue a job, unless there is one with its id already. Return that job."""
        sync_tree(uploaded)
        with self._lock:
            if existing := self.find(record.id):
                return existing
            self.check_room()
            self.store.add(record, uploaded)
            self._enqueue(_Entry(record))
        return record

    def remove(self, job_id: str) -> None:
        """Stop a job if it runs, and remove it with its files."""
        with self._lock:
            entry = self._entries.pop(job_id, None)
        if entry:
            entry.stop.set()
            if entry.future and not entry.future.cancel():
                wait([entry.future])
            self.store.remove(job_id)

    def _recover(self, record: JobRecord) -> None:
        entry = _Entry(record)
        interrupted = not record.finished and self.store.was_running(record.id)
        self.store.clean(record)
        if interrupted:
            entry.update(interruptions=record.interruptions + 1)
            self._save(entry.record)
        self._enqueue(entry)

    def _enqueue(self, entry: _Entry) -> None:
        self._entries[entry.record.id] = entry
        if not entry.record.finished:
            entry.future = self._pool.submit(self._run, entry)

    def _run(self, entry: _Entry) -> None:
        try:
            status = self._run_attempts(entry)
        except Exception as error:
            logger.exception("job %s could not be run", entry.record.id)
            cause = getattr(error, "strerror", None) or type(error).__name__
            status = _failed(f"the server could not run the job: {cause}")
        if status:
            record = entry.record.model_copy(update={**dict(status), "finished": datetime.now(UTC)})
            if self._save(record):  # Otherwise it keeps its uploads, to run again after a restart.
                self.store.clean(record)
            self._finished.labels(record.state).inc()
            entry.record = record

    def _run_attempts(self, entry: _Entry) -> JobStatus | None:
        """Return the job's final status, or None if it was stopped."""
        if (count := entry.record.interruptions) >= MAX_INTERRUPTIONS:
            return _failed(f"the server died {count} times while it ran this job")
        while not entry.stop.is_set():
            try:
                return self._run_attempt(entry)
            except ChildProcessError as crash:
                self._crashes.inc()
                entry.update(**dict(JobStatus()), crashes=(count := entry.record.crashes + 1))
                if count >= MAX_CRASHES:
                    return _failed(f"the job's worker died {count} times; the last time, {crash}")
                self._save(entry.record)
        return None

    def _run_attempt(self, entry: _Entry) -> JobStatus | None:
        settings, folder = self._settings, self.store.attempt_path(entry.record.id)
        attempt = Attempt(
            folder=folder,
            dry_run=entry.record.dry_run,
            allow_hub=settings.allow_hub,
            minutes=settings.max_job_minutes,
        )
        on_ray = settings.ray is not None
        statuses = run_on_ray(attempt, settings.ray_cpus) if on_ray else run_here(attempt)
        try:
            for status in statuses:
                if entry.stop.is_set():
                    break
                if status and status.state == "running":
                    entry.update(**dict(status))
                elif status:
                    if status.state == "succeeded":
                        (folder / RESULT).rename(folder.parent / RESULT)
                    return status
            return None
        finally:
            statuses.close()
            shutil.rmtree(folder, ignore_errors=True)

    def _save(self, record: JobRecord) -> bool:
        try:
            self.store.save(record)
        except OSError as error:
            logger.error("the state of job %s could not be saved: %s", record.id, error)
            return False
        return True

    def _remove_expired(self) -> None:
        lifetime = self._settings.keep_days * _DAY
        while not self._closed.is_set():
            now = datetime.now(UTC)
            for record in self.records():
                if record.finished and (now - record.finished).total_seconds() > lifetime:
                    self.remove(record.id)
            self._closed.wait(min(60, max(lifetime / 10, 0.1)))

    def _stop_all(self) -> None:
        self._closed.set()
        for entry in list(self._entries.values()):
            entry.stop.set()
        self._pool.shutdown(cancel_futures=True)

    def _count(self, state: str) -> int:
        return sum(record.state == state for record in self.records())

    def _add_metrics(self, registry: CollectorRegistry) -> None:
        jobs = Gauge("pruner_jobs", "Jobs that the server holds.", ["state"], registry=registry)
        for state in STATES:
            jobs.labels(state).set_function(partial(self._count, state))
        self._finished = Counter(
            "pruner_jobs_finished", "Jobs that have ended.", ["state"], registry=registry
        )
        self._crashes = Counter("pruner_worker_crashes", "Workers that died.", registry=registry)


def _failed(error: str) -> JobStatus:
    return JobStatus(state="failed", error=error)
