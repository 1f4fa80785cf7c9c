"""The `README.md` of a model's folder, whose figures describe the model before pruning."""

import codecs
import re
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

_METADATA = re.compile(rb"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_RESULTS = {"model-index", "model_index"}
"""The Hugging Face Hub shows the evaluation results under these keys as the model's own."""


def start_card_with(folder: Path, note: str) -> None:
    """Put a Markdown `note` before the text of the folder's card, if it has one.

    The card's metadata stays at the top, where the Hub needs it, but loses its evaluation results.
    """
    for card in (path for path in folder.iterdir() if path.name.lower() == "readme.md"):
        head, text = b"", card.read_bytes().removeprefix(codecs.BOM_UTF8)
        if match := _METADATA.match(text):
            head, text = b"---\n%b---\n\n" % _without_results(match[1]), text[match.end() :]
        card.write_bytes(head + note.encode() + b"\n\n" + text.lstrip(b"\r\n"))


def _without_results(metadata: bytes) -> bytes:
    yaml = YAML()
    yaml.preserve_quotes = yaml.allow_duplicate_keys = True
    with suppress(YAMLError, ValueError):  # The Hub cannot read such metadata either.
        if isinstance(values := yaml.load(metadata), dict) and (keys := _RESULTS & {*values}):
            for key in keys:
                del values[key]
            yaml.dump(values, written := BytesIO())
            return written.getvalue()
    return metadata
