"""Builds a torch module from stored tensors, and maps their stored names to their paths.

A tensor's *stored name* is its key in the checkpoint. Its *path* is its key in the module's state
dict. The two can differ, because transformers renames some tensors as it loads them.
"""

import copy
import itertools
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from pruner.errors import PrunerError
from pruner.models.transformers.arguments import allow_any_padding
from pruner.models.transformers.forms import match_sizes_to_weight
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.tensors import device

# These can name code on the Hub. Without them, transformers picks its built-in default.
BUILT_IN_IMPLEMENTATIONS = {"attn_implementation": None, "experts_implementation": None}

Attribute = tuple[str, str]
"""The path of a submodule, and the name of one of its attributes or of its config's."""
CONFIG_PREFIX = "config."


@dataclass(frozen=True)
class ModuleSpec:
    """All that transformers needs to build a module, except for the weights."""

    module_class: Any
    config_class: Any
    settings: Mapping[str, Any]
    """The content of config.json."""

    def config(self) -> Any:
        return self.config_class.from_dict(copy.deepcopy(self.settings), **BUILT_IN_IMPLEMENTATIONS)

    def build_empty(self) -> Any:
        """Return the module without memory for its weights, or None if the config is refused."""
        with suppress(PrunerError), calling_transformers("refused"), torch.device("meta"):
            return self.module_class(self.config())
        return None

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with these config values. A dotted key refers to a nested config."""
        settings = copy.deepcopy(dict(self.settings))
        for key, value in changes.items():
            *parents, last = key.split(".")
            holder = settings
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[last] = value
        return replace(self, settings=settings)


def read_spec(folder: Path) -> ModuleSpec:
    """Read the config of a model's folder. Raise an error if transformers cannot run that model."""
    with calling_transformers(f"transformers cannot read the config of {folder}"):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder, local_files_only=True)
        _check_runnable(folder, settings)
        config = transformers.AutoConfig.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        if isinstance(config, transformers.TimmWrapperConfig):
            kind = transformers.TimmWrapperForImageClassification
            kind = kind if config.num_labels else transformers.TimmWrapperModel
        elif not config.architectures:
            kind = transformers.MODEL_MAPPING[type(config)]
        else:
            kind = getattr(transformers, config.architectures[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise PrunerError(
            f"{folder} names the architecture {config.architectures}, which transformers "
            f"{transformers.__version__} does not have. A model's own code is never run"
        )
    _check_takes_batches(kind)
    if getattr(config, "attention_type", None) == "block_sparse":
        raise PrunerError(
            f"{folder} has BigBird's block-sparse attention, which any short input turns off for "
            "good, so it cannot be measured. To prune it with full attention, set "
            '"attention_type": "original_full" in its config.json'
        )
    return ModuleSpec(kind, type(config), settings)


def _check_takes_batches(kind: Any) -> None:
    if kind.forward is torch.nn.Module.forward:
        raise PrunerError(f"a {kind.__name__} only generates, and has no forward pass to run")
    if kind.__name__.endswith("ForDecision"):
        raise PrunerError(f"a {kind.__name__} reads one prompt at a time, so it takes no batches")


def _check_runnable(folder: Path, settings: Mapping[str, Any]) -> None:
    if settings.get("quantization_config"):
        raise PrunerError(f"{folder} is quantised; prune the model that it was made from")
    if (folder / "adapter_config.json").is_file():
        raise PrunerError(
            f"{folder} holds an adapter, which transformers applies as it loads the weights. Merge "
            "it first, with PEFT's merge_and_unload(), or move its files out of the folder"
        )
    if "pretrained_cfg" in settings and not transformers.utils.is_timm_available():
        raise PrunerError(f"{folder} is a timm model; to run it, first run: pip install timm")
    if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise PrunerError(f"{folder} needs its own code to run, and that is never done")


class Network:
    """A torch module, together with the checkpoint's tensors from which it was loaded.

    `stored` holds those tensors on the CPU, by stored name, and the module uses them without a
    copy. `spec` describes the module as it was loaded. Later edits resize the module, and leave
    `spec` as it is.
    """

    def __init__(self, spec: ModuleSpec, stored: Mapping[str, torch.Tensor]) -> None:
        self.spec, self.stored = spec, stored
        self.loadable = stored
        """Tensors in the shapes that `spec` describes, from which a module can be loaded anew."""
        kind = spec.module_class
        with calling_transformers(f"transformers cannot load these weights as a {kind.__name__}"):
            self.module, loading = kind.from_pretrained(
                None,
                config=spec.config(),
                state_dict=dict(stored),
                dtype=torch.float32,
                generation_config=transformers.GenerationConfig(),
                use_kernels=False,
                ignore_mismatched_sizes=True,  # To name the tensor below.
                output_loading_info=True,
            )
        state = self.module.state_dict()
        _check_complete(kind.__name__, state, loading)
        self.random_paths = set(loading["missing_keys"])
        """The tensors that the checkpoint lacks, such as an unused pooler's."""

        # Loading renames tensors without copying them, so their memory tells which is which.
        name_at = {_memory_address(tensor): name for name, tensor in stored.items()}
        self.name_of = {
            path: name_at[_memory_address(tensor)]
            for path, tensor in state.items()
            if _memory_address(tensor) in name_at
        }
        """The stored name for each path in the module, unless loading converted the tensor."""
        self.paths_of: dict[str, list[str]] = {}
        """The paths for each such name: several, if it is tied."""
        for path, name in self.name_of.items():
            self.paths_of.setdefault(name, []).append(path)
        self.trained_paths = {
            path
            for path, parameter in self.module.named_parameters(remove_duplicate=False)
            if parameter.requires_grad
        }
        allow_any_padding(self.module)
        with calling_transformers(f"the model does not fit on {device()}"):
            self.module.requires_grad_(False).to(device())

    def changed(self, tensors: Mapping[str, torch.Tensor]) -> Self:
        """Return a copy with these tensors, which may have other shapes. It shares the rest."""
        edited = copy.copy(self)
        edited.module, edited.stored = self.private_module(), {**self.stored, **tensors}
        indirect = {name: x for name, x in tensors.items() if name not in self.paths_of}
        edited.loadable = {**self.loadable, **indirect}
        for name in tensors.keys() - indirect.keys():
            _assign(edited.module, self.paths_of[name], tensors[name])
        for path, tensor in self.converted(indirect).items():
            _assign(edited.module, [path], tensor)
        return edited

    def converted(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return, by path, what loading makes of tensors that the module does not hold as stored.

        transformers fuses the experts of a mixture, for example.
        """
        if not tensors:
            return {}
        loaded = Network(self.spec, {**self.loadable, **tensors})
        unchanged = {path for path, name in loaded.name_of.items() if name not in tensors}
        paths = self.module.state_dict().keys() - unchanged - loaded.random_paths
        return {path: x for path, x in loaded.module.state_dict().items() if path in paths}

    def forget(self, names: Collection[str]) -> None:
        """Note that the module no longer holds these stored tensors."""
        self.stored = {name: x for name, x in self.stored.items() if name not in names}
        self.paths_of = {name: paths for name, paths in self.paths_of.items() if name not in names}
        self.name_of = {path: name for path, name in self.name_of.items() if name not in names}

    def private_module(self) -> Any:
        """Return a copy of the module that can be changed, and that shares its weights."""
        shared = (*self.module.parameters(), *self.module.buffers())
        return copy.deepcopy(self.module, {id(tensor): tensor for tensor in shared})


def is_within(path: str, parent: str) -> bool:
    """Whether a dotted path is `parent` or lies inside it. Everything lies inside ""."""
    return not parent or path == parent or path.startswith(f"{parent}.")


def common_parent(paths: Iterable[str]) -> str:
    """Return the longest dotted path that all of `paths` lie inside."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda n: len({*n}) == 1, levels))


def integer_attributes(module: Any, parent: str = "") -> dict[Attribute, int]:
    """Return the integers that the submodules inside `parent` hold, and those of their configs.

    Layers with a `weight` are left out: their sizes are read from that weight.
    """
    found: dict[Attribute, int] = {}
    for path, inner in module.get_submodule(parent).named_modules(prefix=parent):
        config = vars(inner).get("config")
        settings = {CONFIG_PREFIX + k: v for k, v in getattr(config, "__dict__", {}).items()}
        if not hasattr(inner, "weight"):
            found |= {(path, k): v for k, v in (vars(inner) | settings).items() if type(v) is int}
    return found


def _assign(module: Any, paths: Iterable[str], tensor: torch.Tensor) -> None:
    """Put one tensor at each of `paths`, so that tied weights stay tied."""
    parameter = torch.nn.Parameter(tensor.to(device()), requires_grad=False)
    for path in paths:
        parent, _, name = path.rpartition(".")
        owner = module.get_submodule(parent)
        old = getattr(owner, name)
        setattr(owner, name, parameter if isinstance(old, torch.nn.Parameter) else parameter.data)
        if name == "weight" and old.shape != tensor.shape:
            match_sizes_to_weight(owner)


def _memory_address(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _check_complete(
    kind: str, state: Mapping[str, torch.Tensor], loading: Mapping[str, Any]
) -> None:
    if mismatched := loading["mismatched_keys"]:
        path, stored, wanted = min(mismatched)
        raise PrunerError(f"{path} has the shape {[*stored]}, but config.json gives {[*wanted]}")
    # Encoders are often stored without their pooler, or a vector that only training uses.
    missing = [p for p in loading["missing_keys"] if state[p].ndim > 1 and "pooler" not in p]
    if missing:
        raise PrunerError(
            f"the checkpoint lacks {min(missing)}, so a {kind} would be partly random; "
            "check `architectures` in config.json"
        )
