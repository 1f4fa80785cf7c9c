"""Reads YAML 1.2, in which an unquoted 2:4 is text, with one-line errors."""

from itertools import chain
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from pruner.errors import PrunerError

MOST_BYTES = 256 * 1024


def read_yaml(path: Path) -> object:
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MOST_BYTES + 1), str(path))
    except OSError as error:
        raise PrunerError(f"{path} cannot be read: {error.strerror}") from None


def parse_yaml(content: bytes, source: str) -> object:
    if len(content) > MOST_BYTES:
        raise PrunerError(f"{source}: too large for a recipe (over {MOST_BYTES // 1024} KiB)")
    try:
        _check_expansion(YAML(typ="safe", pure=True).compose(content), source)
        data = YAML(typ="safe", pure=True).load(content)
    except PrunerError:
        raise
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = "\N{NO-BREAK SPACE}".encode() in content
        hint = "; the file has no-break spaces, which YAML does not count as spaces" * pasted
        raise PrunerError(f"{source}{line}: {_describe(error)}{hint}") from None
    except RecursionError:
        raise PrunerError(f"{source}: nested too deeply") from None
    except (YAMLError, ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise PrunerError(f"{source}: not YAML in UTF-8 or UTF-16 ({reason})") from None
    if data is None:
        raise PrunerError(f"{source}: empty; a recipe needs at least a line like `sparsity: 0.8`")
    return data


def _check_expansion(root: Node, source: str) -> None:
    """Refuse a document that is too large: aliases let a few lines stand for billions of values."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, MappingNode):
            nodes.extend(chain.from_iterable(node.value))
        elif isinstance(node, SequenceNode):
            nodes.extend(node.value)
        if len(nodes) > MOST_BYTES:
            raise PrunerError(f"{source}: too large for a recipe once its aliases are expanded")


def _describe(error: MarkedYAMLError) -> str:
    problem = str(error.problem)[:200]
    if isinstance(error, DuplicateKeyError):
        return problem.partition(" with value")[0].replace("found duplicate", "repeated")
    if "alias" in f"{error.context} {problem}":
        return 'a glob that starts with * needs quotes, as in match: "*dense*"'
    if "'\\t'" in problem:
        return "YAML needs spaces here, not a tab"
    return problem
