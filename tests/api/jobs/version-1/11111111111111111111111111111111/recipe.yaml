input: model.safetensors
output: pruned.safetensors
sparsity: 0.5
