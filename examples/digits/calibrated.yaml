# yaml-language-server: $schema=../../configs/recipe.schema.json
#
# The same blocks and sparsity as configs/digits.yaml, chosen and refitted on sample input.

input: model.keras
output: out/digits-calibrated.keras

sparsity: 0.8
block: [4, 4]
calibration:
  data: ../../out/digits-samples.npz   # unlabelled training images, written by `make demo`

rules:
  - match: "head/*"
    skip: true
