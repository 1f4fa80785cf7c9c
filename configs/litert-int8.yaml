# yaml-language-server: $schema=recipe.schema.json
#
# Smallest on LiteRT, with 8-bit weights (docs/litert.md):
#
#   pruner prune configs/litert-int8.yaml --input model.keras --output pruned.keras
#   pruner export pruned.keras model.tflite --sparse-int8
#
# That file needs LiteRT 2.4.1 or later. With --int8 it runs in older ones, but its zeros gain
# nothing.
#
# A Dense layer gains if its inputs are a multiple of 16, up to 4096. The same model also
# exports well in float32, since each of these blocks is four of the float kernel's.
#
# Few models keep their accuracy at this sparsity in one shot. Give the same recipe to
# pruner.PruningCallback to reach it during training, and skip a small output layer in a rule.

sparsity: 0.9    # the sparse kernel is used from 0.8, or 0.9 for a layer under 1 MiB
block: [16, 1]   # the int8 kernel takes 16 consecutive inputs of one output at a time
balanced: true   # equal rows can run a little faster; leave it out if accuracy matters more
