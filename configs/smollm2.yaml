# yaml-language-server: $schema=recipe.schema.json
#
# A bfloat16 language model in the 2:4 pattern of NVIDIA's sparse tensor cores. The output stays
# bfloat16, and the embedding, which is also the output layer, stays dense.
# Magnitude pruning alone costs this model much of its quality: fine-tune the result.

input: hf://HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-pruned

pattern: "2:4"    # keep 2 of every 4 consecutive inputs
