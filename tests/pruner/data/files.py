import json
from pathlib import Path

from pruner.data import load_samples
from pruner.recipes.data import DataFile
from tests.pruner.models.doubles import Function


def load(path, model=None, purpose="evaluation", **options):
    return load_samples(DataFile(data=path, **options), model or Function(), purpose=purpose)


def write(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def jsonl(*records):
    return write("d.jsonl", "\n".join(map(json.dumps, records)))
