"""Finds the columns of a table, or the keys of a record, that hold the text, label and group."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from pruner.data.request import ReadRequest
from pruner.errors import PrunerError, first_few, warn

_MAX_LISTED = 40
# Names that suggest a role, but not surely enough to be read without the user's word.
_SUGGESTIVE_NAMES = {
    "label": re.compile(
        r".*(label|lable|lbl).*|y(true|test)?|target|class(es|id|name)?|category|sentiment"
        r"|gold|relevance|groundtruth"
    ),
    "text_pair": re.compile(
        r"(text|sent|sentence|question)(2|b|pair)|pair(text)?|hypothesi|passage"
    ),
}


def simplified(name: str) -> str:
    """Return a column's name without letter case, spaces, punctuation and a plural s."""
    letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())
    return letters if letters.endswith(("ss", "sses")) else letters.removesuffix("s")


def find_columns(
    names: Sequence[str], roles: Iterable[str], request: ReadRequest, position: str | None = None
) -> dict[str, str]:
    """Return the one of `names` that holds each of `roles`, such as "text" and "label".

    A role is looked for under the name that the user gave in `columns`, which must then exist, or
    else under its default name. An exact match comes before one that is only spelled alike.
    """
    taken = {simplified(name) for name in request.columns.values()}
    found = {}
    for role in roles:
        if role not in request.columns and simplified(role) in taken:
            continue
        wanted = request.columns.get(role, role)
        matches = [name for name in names if name == wanted] or [
            name for name in names if name.strip() and simplified(name) == simplified(wanted)
        ]
        if len(matches) == 1:
            found[role] = matches[0]
        elif matches:
            problem = f"has {len(matches)} columns named like {wanted!r}"
            raise column_error(problem, names, role, request, position, matches[0])
        elif role in request.columns:
            raise column_error(f"has no column {wanted!r}", names, role, request, position)
    return found


def column_error(
    problem: str,
    names: Sequence[str],
    role: str,
    request: ReadRequest,
    position: str | None = None,
    example: str | None = None,
) -> PrunerError:
    """Return an error that lists the columns, and shows how to name the one that holds `role`."""
    listed = first_few([repr(name[:60]) for name in names if name.strip()], _MAX_LISTED) or "none"
    how = _how_to_name(role, example or "NAME", request)
    message = f"{problem}; its columns are {listed}. Name the one for {role}: {how}"
    return request.error_at(position, message) if position else request.error(message)


def warn_of_unread_columns(
    found: Mapping[str, str], names: Iterable[object], request: ReadRequest
) -> None:
    """Warn if a role that matters has no column, while the name of an unread one suggests it."""
    unread = sorted(name for name in names if isinstance(name, str) and name not in found.values())
    matters = {"label": request.needs_valid_labels, "text_pair": "text" in found}
    for role, pattern in _SUGGESTIVE_NAMES.items():
        likely = [name for name in unread if pattern.fullmatch(simplified(name))]
        if likely and matters[role] and role not in found:
            warn(
                f"{request.source} is read without a {role}. If {likely[0]!r} holds it, "
                f"{_how_to_name(role, likely[0], request)}"
            )


def _how_to_name(role: str, name: str, request: ReadRequest) -> str:
    def quoted(text: str) -> str:
        return text if re.fullmatch(r"\w+", text) else json.dumps(text[:60], ensure_ascii=False)

    columns = {**request.columns, role: name}
    key = ", ".join(f"{each}: {quoted(column)}" for each, column in columns.items())
    flag = f"`--column {role}={quoted(name)}`"
    return f"write `columns: {{{key}}}` beside `data` in a recipe, or give pruner compare {flag}"
