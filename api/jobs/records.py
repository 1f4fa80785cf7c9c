"""What the server, its workers and its clients tell each other about a job."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

from pruner.reporting.report import Report

JOBS_PATH = "/v1/jobs"
State = Literal["queued", "running", "succeeded", "failed"]
STATES = get_args(State)

# What a job's folder holds, and then what its result holds.
RECORD, RECIPE, UPLOADS, RESULT = "job.json", "recipe.yaml", "uploads", "result"
OUTPUT, REPORT, PAGE = "output", "report.json", "report.html"


class JobStatus(BaseModel):
    """The part of a job that its worker reports."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    state: State = "queued"
    stage: str | None = None
    """What the job is doing, as the command's progress bar names it."""
    done: int = 0
    total: int = 0
    """The stage's amount of work, or 0 while that is not known."""
    error: str | None = None
    warnings: tuple[str, ...] = ()
    """Every warning that the command would print, including those in the report."""
    output_kind: Literal["file", "folder", "files"] | None = None
    """A folder is sent as a zip of its contents. So are several files, such as shards."""


class JobRecord(JobStatus):
    """A job without its report, as `job.json` stores it."""

    id: str
    output: str | None
    """The last part of the recipe's `output`."""
    dry_run: bool = False
    created: datetime
    finished: datetime | None = None
    crashes: int = 0
    """How often its worker has died."""
    interruptions: int = 0
    """How often the server has been killed while it ran."""


class Job(JobRecord):
    """A recipe that the server has accepted. It has a report once it has succeeded."""

    report: Report | None


class Attempt(BaseModel):
    """What a worker needs to run a job once."""

    folder: Path
    """A new folder inside the job's, and the only one in which the worker may write."""
    dry_run: bool
    allow_hub: bool
    minutes: float


def rewrite_messages(report: Report, rewrite: Callable[[str], str]) -> Report:
    """Return a copy of a report with `rewrite` applied to the sentences that may name a path."""
    messages = {"warnings": report.warnings, "remarks": report.remarks}
    return report.model_copy(update={k: tuple(map(rewrite, v)) for k, v in messages.items()})
