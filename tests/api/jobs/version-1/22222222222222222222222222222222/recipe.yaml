input: model.h5
output: pruned.h5
sparsity: 0.5
