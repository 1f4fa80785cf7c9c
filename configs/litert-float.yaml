# yaml-language-server: $schema=recipe.schema.json
#
# Smaller and faster on LiteRT, with float32 weights (docs/litert.md):
#
#   pruner prune configs/litert-float.yaml --input model.keras --output pruned.keras
#   pruner export pruned.keras model.tflite
#
# Few models keep their accuracy at this sparsity in one shot. Give the same recipe to
# pruner.PruningCallback to reach it during training, and skip a small output layer in a rule.

sparsity: 0.9   # the sparse kernel is used from 0.8, or 0.9 for a layer under 1 MiB
block: [4, 1]   # the float kernel takes 4 consecutive inputs of one output at a time
