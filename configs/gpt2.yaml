# yaml-language-server: $schema=recipe.schema.json
#
# GPT-2 from the Hugging Face Hub, written as a model folder with its config and tokenizer.
# Its linear layers are stored inputs first, unlike PyTorch's Linear; pruner knows that.
# Embeddings, norms and the causal-mask buffers are left alone.
#
# Magnitude pruning alone costs this model most of its quality: fine-tune the result, or
# calibrate instead (docs/calibration.md).

input: hf://openai-community/gpt2
output: out/gpt2-pruned

sparsity: 0.5
block: [4, 4]

rules:
  - match: "*.attn.c_proj.weight"   # the smallest kernels, so removing less here costs little
    sparsity: 0.3
