# yaml-language-server: $schema=recipe.schema.json
#
# Faster in TensorFlow itself, for layers of 512×512 weights or more
# (docs/block-sparse-layers.md). Prune, then replace the layers:
#
#   fast = pruner.to_block_sparse(pruned_model)
#
# Large blocks cost more accuracy than small ones, so reach this sparsity during training,
# with pruner.PruningCallback, and skip small layers in a rule.

sparsity: 0.9
block: [32, 32]   # each block is a small matrix product; wider ones run faster
balanced: true    # every column keeps as many blocks, so a layer is one batched product
