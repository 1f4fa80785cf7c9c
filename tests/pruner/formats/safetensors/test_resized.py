import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from pruner.errors import PrunerError
from pruner.formats import open_checkpoint
from tests.pruner.formats.safetensors.samples import INDEX, as_bits, sample_tensors, save_shards

KEPT = [0, 3, 4, 9, 11]


def resize(source, destination, values, config_changes):
    shapes = {name: array.shape for name, array in values.items()}
    with open_checkpoint(source) as checkpoint:
        checkpoint.write_resized(destination, shapes, values, values.get, config_changes)


@pytest.mark.parametrize("shard_size", ["1KB", "1GB"])
def test_transformers_loads_a_narrower_model(tmp_path, shard_size):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "in", max_shard_size=shard_size)
    values = {
        name: weight.numpy().take(KEPT, axis=int("down_proj" in name))
        for name, weight in model.state_dict().items()
        if ".mlp." in name
    }
    resize(tmp_path / "in", tmp_path / "out", values, {"intermediate_size": len(KEPT)})

    narrow = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokens = torch.arange(16)[None]
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight[:, np.setdiff1d(range(12), KEPT)] = 0
        torch.testing.assert_close(narrow(tokens).logits, model(tokens).logits)
    if shard_size == "1KB":
        count = narrow.num_parameters()
        totals = json.loads((tmp_path / "out" / INDEX).read_text())["metadata"]
        assert totals == {"total_parameters": count, "total_size": 4 * count}


def test_all_but_the_new_shapes_and_settings_is_kept(tmp_path):
    tensors = sample_tensors(np.float16)
    source = save_shards(tmp_path / "in", tensors).parent
    (source / "config.json").write_text('{"name": "a", "text_config": {"width": 30, "depth": 1}}')
    values = {"fc1.weight": tensors["fc1.weight"][KEPT], "fc1.bias": tensors["fc1.bias"][KEPT]}
    resize(source, tmp_path / "out", values, {"text_config.width": 5})

    for shard in source.glob("*.safetensors"):
        expected = {name: values.get(name, old) for name, old in load_file(shard).items()}
        assert as_bits(load_file(tmp_path / "out" / shard.name)) == as_bits(expected)
        assert safe_open(tmp_path / "out" / shard.name, "numpy").metadata() == {"format": "pt"}
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == {"name": "a", "text_config": {"width": 5, "depth": 1}}
    with pytest.raises(PrunerError, match="is a folder"):
        resize(source, tmp_path / INDEX, values, {})
