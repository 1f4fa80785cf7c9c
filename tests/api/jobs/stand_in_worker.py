"""A worker that starts in milliseconds. The upload named `plan` says what it does.

It first writes its process id, its child's and its variables to `started.json`. A plan of `wait`
goes on until a file `go` appears in the job's folder. The output lists the uploads.
"""

import json
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path


def send(**status):
    connection.send_bytes(json.dumps(status).encode())


attempt, connection = Path(json.loads(sys.argv[1])["folder"]), Connection(int(sys.argv[2]))
job, uploads = attempt.parent, attempt.parent / "uploads"
plan = next(uploads.rglob("plan")).read_text()
pids = [os.getpid(), *([subprocess.Popen(["sleep", "600"]).pid] if plan == "wait" else [])]
(attempt / "started.json").write_text(json.dumps({"pids": pids, "variables": dict(os.environ)}))
send(state="running", stage="Working", done=1, total=3)

if plan == "crash":
    os.kill(os.getpid(), signal.SIGKILL)
if plan == "fail":
    send(state="failed", error="it went wrong")
    sys.exit()
while plan == "wait" and not (job / "go").exists():
    time.sleep(0.01)

files = {str(p.relative_to(uploads)): p.stat().st_size for p in uploads.rglob("*") if p.is_file()}
(attempt / "result").mkdir()
(attempt / "result/output").write_text(json.dumps(files))
(attempt / "result/report.json").write_text('{"tensors": []}')
send(state="succeeded", output_kind="file")
