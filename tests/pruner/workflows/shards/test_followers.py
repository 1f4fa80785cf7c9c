import numpy as np
import pytest
from safetensors.numpy import load_file

from pruner import Recipe, prune_checkpoint
from tests.mask_oracle import expected_mask
from tests.pruner.workflows.shards.samples import SHARDS, save_model

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("allocation", ["uniform", "global"])
@pytest.mark.parametrize("between", [0, SHARDS - 1], ids=["two shards", "one shard"])
def test_a_tied_head_takes_the_mask_of_its_table(tmp_path, between, allocation):
    table = np.random.default_rng(0).standard_normal((16, 8), np.float32)
    biases = {f"fc{n}.bias": np.ones(2, np.float32) for n in range(between)}
    model = save_model(tmp_path / "model", {HEAD: table, **biases, TABLE: table})
    (model / "config.json").write_text('{"tie_word_embeddings": true}')
    rule = {"match": TABLE, "role": "kernel"}
    recipe = Recipe(sparsity=0.5, block=(4, 2), allocation=allocation, rules=[rule])
    steps = []
    report = prune_checkpoint(model, tmp_path / "out", recipe, progress=lambda *s: steps.append(s))

    shards = map(load_file, (tmp_path / "out").glob("*.safetensors"))
    pruned = {name: values for shard in shards for name, values in shard.items()}
    expected = table * expected_mask(table, sparsity=0.5, block=(4, 2), layout="io")
    np.testing.assert_array_equal(pruned[TABLE], expected)
    np.testing.assert_array_equal(pruned[HEAD], expected)
    assert report[HEAD].removed == table.size // 2
    assert steps[-1] == (2 * table.size, 2 * table.size)
