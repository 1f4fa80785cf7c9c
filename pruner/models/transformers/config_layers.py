"""Works out the config of a model that has lost layers, by building candidates without weights.

The names of a config's keys only suggest how each may have to change. A candidate is accepted
if every layer that it builds has the shapes and the settings of the layer that it stands for.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pruner.models.transformers.network import ModuleSpec, is_within

_ABOUT_LAYERS = re.compile(r"layer|block|depth|dense_replace|attention_window|attn_idx")
_COUNTS_LAYERS = re.compile(r"(layers?|blocks|depths?)$")
# A layer's own number and its dropout rate change with its position, but not what it computes.
_POSITION_ONLY = re.compile(r"idx|index|_id$|layer_num|drop|n(um)?_\w*layers?$|depth|^p$")
_MOST_TRIALS = 32


def layer_changes(spec: ModuleSpec, stack: str, kept: Sequence[bool]) -> dict[str, Any] | None:
    """Return the config values that leave only the `kept` layers, or None if there are none.

    `stack` is the path of the list of layers in the module. Keys of nested configs are dotted.
    """
    dense = spec.build_empty()
    if dense is None:
        return None
    described = _description(dense, stack)
    expected = {new: x for old, x in described.items() if (new := renumbered(old, {stack: kept}))}
    for prefix, config in _configs(dense.config, ""):
        for changes in itertools.islice(_candidates(config, stack, kept), _MOST_TRIALS):
            stated = _stated_in(spec.settings, prefix)
            changes |= _backbone_changes(stated, kept)
            changes |= {
                alias: changes[key]
                for alias, key in config.attribute_map.items()
                if alias in stated and key in changes
            }
            dotted = {prefix + key: value for key, value in changes.items()}
            module = spec.changed(dotted).build_empty()
            if module is not None and _description(module, stack) == expected:
                loaded = dict(_configs(module.config, ""))[prefix]
                if all(_as_json(getattr(loaded, key)) == changes[key] for key in changes):
                    return dotted
    return None


def renumbered(name: str, stacks: Mapping[str, Sequence[bool]]) -> str | None:
    """Return the name of a tensor or a module once the layers that stay are numbered without gaps.

    `stacks` maps the name of each list of layers to True for each layer that stays. The result is
    None for a name inside a dropped layer.
    """
    for stack, kept in stacks.items():
        for index, stays in enumerate(kept):
            if is_within(name, old := f"{stack}.{index}"):
                return f"{stack}.{sum(kept[:index])}{name.removeprefix(old)}" if stays else None
    return name


def _description(module: Any, stack: str) -> dict[str, Any]:
    """The shape of every tensor, and the class and plain attributes of each module in `stack`."""
    described: dict[str, Any] = {path: x.shape for path, x in module.state_dict().items()}
    for path, inner in module.named_modules():
        if path.startswith(f"{stack}.") and not _POSITION_ONLY.search(path.rpartition(".")[2]):
            described[path] = type(inner)
            for name, value in vars(inner).items():
                is_plain = isinstance(value, int | float | str | tuple | None)
                if is_plain and not (name.startswith("_") or _POSITION_ONLY.search(name)):
                    described[f"{path}.{name}"] = value
    return described


def _configs(config: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for key in config.sub_configs:
        if hasattr(inner := getattr(config, key, None), "sub_configs"):
            yield from _configs(inner, f"{prefix}{key}.")


def _stated_in(settings: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
    for key in prefix.split(".")[:-1]:
        settings = settings.get(key) or {}
    return settings


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _candidates(config: Any, stack: str, kept: Sequence[bool]) -> Iterator[dict[str, Any]]:
    """Yield possible changes to one config, the likeliest first."""
    values = {k: _as_json(v) for k, v in config.to_dict().items() if _ABOUT_LAYERS.search(k)}
    counts = {key: value for key, value in values.items() if _COUNTS_LAYERS.search(key)}
    for key, depths in counts.items():  # A count for each stage, as in ResNet and Swin.
        for stage in map(int, re.findall(r"\.(\d+)\.", stack)):
            if isinstance(depths, list) and depths[stage : stage + 1] == [len(kept)]:
                yield {key: [*depths[:stage], sum(kept), *depths[stage + 1 :]]}

    totals = [key for key, value in counts.items() if type(value) is int and value == len(kept)]
    options = {key: _options(key, value, kept) for key, value in values.items()}
    options = {key: found for key, found in options.items() if len(found) > 1}
    for chosen in itertools.product(*options.values()) if totals else ():
        # A count that stays is stated too, since its default may be the count that changes.
        changes = dict(zip(options, chosen, strict=True))
        yield {key: new for key, new in changes.items() if new != values[key] or key in totals}


def _backbone_changes(stated: Mapping[str, Any], kept: Sequence[bool]) -> dict[str, Any]:
    """Renumber the outputs of a vision backbone, such as DINOv2, that calls each layer a stage."""
    names = stated.get("stage_names") or ()
    if len(names) != len(kept) + 1 or "depths" in stated:
        return {}
    outputs = [names.index(name) for name in stated.get("out_features") or names[-1:]]
    indices = sorted({sum(kept[:index]) for index in outputs})
    return {
        "stage_names": names[: sum(kept) + 1],
        "out_features": [names[index] for index in indices],
        "out_indices": indices,
    }


def _options(key: str, value: Any, kept: Sequence[bool]) -> list[Any]:
    """Return what a config value may become, ending with the value itself."""
    options: list[Any] = []
    may_count_layers = type(value) is int and re.search(r"layer|blocks|dense|depth", key)
    if may_count_layers and 0 < value <= len(kept):
        options += [sum(kept[:value]), sum(kept[-value:])]  # It counts the first or last layers.
    elif isinstance(value, list):
        if len(value) == len(kept):  # It has a value for each layer.
            options.append(list(itertools.compress(value, kept)))
        if all(type(index) is int and 0 <= index < len(kept) for index in value):
            options.append([sum(kept[:index]) for index in value if kept[index]])
    options.append(value)
    return [option for index, option in enumerate(options) if option not in options[:index]]
