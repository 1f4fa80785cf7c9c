# yaml-language-server: $schema=recipe.schema.json
#
# For very high sparsity during training. Chosen on a validation split of Fashion-MNIST, for the
# 784-512-256-10 network and the 4,690 steps of docs/training.md.
#   model.fit(x, y, callbacks=[pruner.PruningCallback(pruner.Recipe.from_yaml(path))])

sparsity: 0.97
block: [4, 4]
allocation: erk     # smaller kernels stay denser
pooling: l2         # one large weight can save its block

rules:
  - match: "head/*"
    skip: true

schedule:           # scale the three step counts to your own run
  begin_step: 200
  end_step: 3600
  frequency: 25     # many small updates
  power: 5          # early cuts are cheap; the last blocks go slowly
