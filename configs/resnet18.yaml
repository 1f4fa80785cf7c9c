# yaml-language-server: $schema=recipe.schema.json
#
# ResNet-18, with blocks of 4 input by 4 output channels at each kernel position.
# It needs the `hf` extra, and a few hundred photographs of your own in images/.

input: hf://microsoft/resnet-18
output: out/resnet18-pruned

sparsity: 0.5
block: [4, 4]
allocation: erk   # the wide late layers give more, so that the small early ones can give less

calibration:
  data: images    # relative to this file

rules:
  - match: ["*.embedder.*", "classifier.*"]   # the three-channel stem and the classifier
    skip: true
