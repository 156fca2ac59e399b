"""The custom ops and the search for the best logits in CUDA: kernels, plans, a compiler and a launcher."""
