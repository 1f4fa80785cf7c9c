# yaml-language-server: $schema=recipe.schema.json
#
# GPT-2 from the Hugging Face Hub, written as a model folder with its config and tokenizer.
# Embeddings, norms and the causal-mask buffers are left alone.
#
# It needs the `hf` extra, and running text of your own in text.txt. Without `calibration` it
# needs neither, but magnitude pruning alone costs this model most of its quality.

input: hf://openai-community/gpt2
output: out/gpt2-pruned

sparsity: 0.5
block: [4, 4]
pooling: l2       # ranks blocks by what removing them costs

calibration:
  data: text.txt  # relative to this file
  samples: 32     # windows of 256 tokens

rules:
  - match: "*.attn.c_proj.weight"   # the smallest kernels, so removing less here costs little
    sparsity: 0.3
