"""Sparse convolutional networks. Inference needs only torch, NumPy, numba, safetensors and, on a GPU, Triton."""
