# Half of every kernel; embeddings stay dense. Chosen with --hold-out, on calibration text alone.
sparsity: 0.5
pooling: l2
