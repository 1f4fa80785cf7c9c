"""The tensors that transformers saves for an architecture, each with the module that owns it.

Models are built on the meta device, so they have their default widths and take no memory.
"""

import copy
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

LAYERS = 6
EXPERTS = 7  # No width is 7, so a Linear with 7 outputs, or 1, beside experts is a router.

_LAYER_COUNT = re.compile(r"(num_(hidden_)?|n_|encoder_|decoder_|num_decoder_)layers?|depth")
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_PLAIN_HEAD = re.compile(
    r"For(\w*(Sequence|Token)Classification|QuestionAnswering|MultipleChoice)$"
)

# What default configs leave open, and switches that add experts.
_WHERE_UNSET = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "vocab_size": 100,
    "vocabulary_map": {"<image>": 1},
    "n_shared_experts": 1,
    "n_routed_experts": EXPERTS,
    "num_experts": EXPERTS,
    "moe_intermediate_size": 96,
    "enable_moe_block": True,
    "is_moe": True,
}
_RESNET = {"backbone_config": {"model_type": "resnet", "out_indices": [2, 3, 4]}}
_FORECAST = {"prediction_length": 8}
_SETTINGS = {
    **dict.fromkeys(["autoformer", "informer", "time_series_transformer"], _FORECAST),
    **dict.fromkeys(["conditional_detr", "dab-detr", "deformable_detr", "detr"], _RESNET),
    "table-transformer": _RESNET,
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
}


class Owner(NamedTuple):
    """The module that holds a saved tensor."""

    kind: str
    """The layer of PyTorch's that it is, or "buffer", or "" for a parameter of another class."""
    classes: list[str]
    """Its class, then its parent's."""
    attribute: str
    rank: int
    transposed: bool | None
    """What a module of fused experts says of itself."""
    axes: list[int]
    """For each saved axis, the axis that it is in the module."""


def model_classes(model_type: str) -> list[str]:
    """The classes that the Auto classes offer, less those that only add a linear head."""
    names = set()
    for key, mapping in vars(modeling_auto).items():
        if key.endswith("MAPPING_NAMES") and key.startswith("MODEL_"):
            found = mapping.get(model_type, ())
            names.update([found] if isinstance(found, str) else found)
    return sorted(name for name in names if not _PLAIN_HEAD.search(name))


def build(class_name: str) -> transformers.PreTrainedModel:
    """Build a model with few layers and experts, or at full depth if it must have that."""
    model_class = getattr(transformers, class_name)

    def at_depth(layers: float) -> transformers.PreTrainedModel:
        config_class = model_class.config_class
        config = config_class(**copy.deepcopy(_SETTINGS.get(config_class.model_type, {})))
        _shrink(config, layers)
        with torch.device("meta"):
            return model_class(config)

    try:
        return at_depth(LAYERS)
    except (ValueError, IndexError, AssertionError):
        return at_depth(float("inf"))


def _shrink(config: transformers.PreTrainedConfig, layers: float) -> None:
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, layers)
        elif not value and key in _WHERE_UNSET:
            setattr(config, key, _WHERE_UNSET[key])
        elif type(value) is int and _LAYER_COUNT.fullmatch(key):
            setattr(config, key, min(value, layers))
        elif type(value) is int and value > 1 and _EXPERT_COUNT.fullmatch(key):
            setattr(config, key, EXPERTS)


def saved_tensors(model: transformers.PreTrainedModel) -> dict[str, object]:
    """The config and the tensors that `save_pretrained` would write, each with its owner."""
    state = remove_tied_weights_from_state_dict(model.state_dict(), model)
    owners = dict(_owners(model))
    with _Provenance({id(tensor): owners.get(name) for name, tensor in state.items()}) as traced:
        saved = revert_weight_conversion(model, dict(state))
    tensors = [
        (name, list(tensor.shape), str(tensor.dtype).removeprefix("torch."), traced.owner(tensor))
        for name, tensor in saved.items()
    ]
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    return {"config": config, "tensors": tensors}


def _owners(model: nn.Module) -> Iterator[tuple[str, Owner]]:
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, attribute = re.sub(r"\.parametrizations\.weight(?=\.)", "", name).rpartition(".")
        module, parent = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
        kind = "Embedding" if id(tensor) in tables else _kind(module, parent)
        owner = Owner(
            kind if isinstance(tensor, nn.Parameter) else "buffer",
            [type(module).__name__, type(parent).__name__],
            attribute,
            tensor.ndim,
            getattr(module, "is_transposed", None),
            list(range(tensor.ndim)),
        )
        yield name, owner


def _kind(module: nn.Module, parent: nn.Module) -> str:
    if isinstance(module, nn.Linear):
        has_experts = any("expert" in name for name, _ in parent.named_children())
        return "Router" if has_experts and module.out_features in (1, EXPERTS) else "Linear"
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "Depthwise" if module.groups == module.in_channels > 1 else "Conv"
    if isinstance(module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return "Depthwise" if module.groups == module.in_channels > 1 else "ConvTranspose"
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return "Linear"
    return "Conv1D" if isinstance(module, Conv1D) else ""


class _Provenance(TorchDispatchMode):
    """Follows tensors through the splits, joins and transposes that saving applies."""

    def __init__(self, owners: dict[int, Owner | None]) -> None:
        super().__init__()
        self._owners = owners
        self._alive: list[torch.Tensor] = []  # A freed tensor's id would be used again.

    def owner(self, tensor: torch.Tensor) -> Owner | None:
        return self._owners.get(id(tensor))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        source = next((t for t in tree_leaves(args) if torch.is_tensor(t) and self.owner(t)), None)
        if source is not None:
            owner = self.owner(source)
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                axes = _axes_after(op.overloadpacket.__name__, args, owner.axes, source, tensor)
                self._owners[id(tensor)] = owner._replace(axes=axes)
                self._alive.append(tensor)
        return result


def _axes_after(
    op: str, args: tuple, axes: list[int], source: torch.Tensor, result: torch.Tensor
) -> list[int]:
    axes = list(axes)
    if op == "permute":
        return [axes[axis] for axis in args[1]]
    if op in ("t", "transpose"):
        first, second = args[1:] or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
    if result.ndim == source.ndim:
        return axes
    # An axis was split off, dropped or merged: each new axis is the old one in which it ends.
    ends = [source.shape[index + 1 :].numel() for index in range(source.ndim)]
    strides = [result.shape[index + 1 :].numel() for index in range(result.ndim)]
    last_first = list(zip(axes, ends, source.shape, strict=True))[::-1]
    return [
        next((axis for axis, end, size in last_first if stride < end * size), axes[0])
        for stride in strides
    ]
