# yaml-language-server: $schema=recipe.schema.json
#
# The pattern of NVIDIA's sparse tensor cores (Ampere and later), for a runtime that uses
# them, such as TensorRT:
#
#   pruner prune configs/two-of-four.yaml --input model.safetensors --output pruned.safetensors
#
# Neither TensorFlow nor LiteRT runs this pattern faster, and pruner's tests check the pattern
# but no such runtime. `pruner pack` stores the result in a little over half the space.

pattern: "2:4"   # keep the 2 largest of every 4 consecutive inputs of each output
