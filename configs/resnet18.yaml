# yaml-language-server: $schema=recipe.schema.json
#
# timm's ResNet-18, with blocks of 4 input by 4 output channels at each kernel position.
# Magnitude pruning alone costs much of its accuracy: fine-tune the result.

input: hf://timm/resnet18.a1_in1k
output: out/resnet18-pruned

sparsity: 0.5
block: [4, 4]
allocation: erk   # the wide late layers give more, so that the small early ones can give less

rules:
  - match: ["conv1.weight", "fc.weight"]   # the three-channel stem and the classifier
    skip: true
