"""Reads the shell commands of the manual, and runs them."""

import re
import shlex
import subprocess

from pruner.cli import main

LANGUAGES = ("bash", "console", "sh")

# A page marks a command that no test can run with a comment, such as `# needs a cluster`.
_MARK = re.compile(r"#.*\b(needs a (download|cluster|container|GPU)|takes minutes)")
_NEVER_RUN = {
    r"(make|pip) ": "installs packages",
    r"python (-m )?benchmarks\b": "is a benchmark",
    r"docker ": "needs a container",
    r"ray |(?s:.*) --ray ": "needs a cluster",
    r"pruner serve\b": "does not end; tests/api starts it",
}
# A command goes on after a backslash, and to the end of a here-document.
_COMMAND = re.compile(r"^(?:\$ )?([^#\s].*<<'?(\w+)'?.*\n(?s:.*?)^\2$|[^#\s](?:.*\\\n)*.*)", re.M)


def commands_in(language, code):
    """In a `console` block, only the lines with a prompt are commands."""
    found = _COMMAND.finditer(code)
    return [match[1] for match in found if language != "console" or match[0].startswith("$ ")]


def reason_not_to_run(command):
    if mark := _MARK.search(command):
        return mark[1]
    return next((why for start, why in _NEVER_RUN.items() if re.match(start, command)), None)


def words_of(command):
    return shlex.split(command.replace("\\\n", ""), comments=True)


def run_command(command):
    """A plain `pruner` command runs in this process, which spares it importing TensorFlow."""
    if command.startswith("pruner ") and not re.search(r"[|<>&;$*]", command):
        try:
            main(words_of(command)[1:])
        except SystemExit as stop:
            status = stop.code
    else:
        status = subprocess.call(["bash", "-eo", "pipefail", "-c", command])
    assert status == 0, command
