# yaml-language-server: $schema=recipe.schema.json
#
# A first recipe: prunes the small digit classifier that comes with the repository.
#   pruner prune configs/digits.yaml

input: ../examples/digits/model.keras   # relative to this file
output: out/digits-magnitude.keras      # relative to the working directory

sparsity: 0.8     # remove the 80% of blocks with the lowest mean magnitude
block: [4, 4]     # inputs × outputs

rules:            # the first match wins; `pruner inspect` prints the names
  - match: "head/*"
    skip: true    # small, and each of its errors lands directly on a class
