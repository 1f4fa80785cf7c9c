# yaml-language-server: $schema=recipe.schema.json
#
# A bfloat16 language model in the 2:4 pattern of NVIDIA's sparse tensor cores. The output stays
# bfloat16, and the embedding, which is also the output layer, stays dense.
# It needs the `hf` extra, and running text of your own in text.txt.

input: hf://HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-pruned

pattern: "2:4"    # keep 2 of every 4 consecutive inputs

calibration:
  data: text.txt  # relative to this file
  samples: 32     # windows of 256 tokens
