"""The `README.md` of a Hugging Face folder, whose figures describe the model before pruning."""

import codecs
import re
from pathlib import Path

_METADATA = re.compile(rb"\s*---[ \t]*\r?\n.*?^---[ \t]*(\r?\n|\Z)", re.DOTALL | re.MULTILINE)
# The Hub shows these evaluation results as the model's own.
_RESULTS = re.compile(
    rb"^['\"]?model[-_]index['\"]? *:.*\n(?:(?:[ \t#].*|-(?!--).*|\r?)\n)*", re.MULTILINE
)


def start_card_with(folder: Path, note: str) -> None:
    """Put a Markdown `note` before the text of the folder's card, if it has one.

    The card's metadata stays at the top, where the Hub needs it, but loses its evaluation results.
    """
    for card in (path for path in folder.iterdir() if path.name.lower() == "readme.md"):
        content = card.read_bytes().removeprefix(codecs.BOM_UTF8)
        metadata = match[0] if (match := _METADATA.match(content)) else b""
        head = _RESULTS.sub(b"", metadata).rstrip() + b"\n\n" if metadata else b""
        card.write_bytes(head + note.encode() + b"\n\n" + content[len(metadata) :].lstrip(b"\r\n"))
