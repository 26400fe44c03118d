"""The kernels that only training needs. They take PyTorch's tensors, and run on PyTorch's threads."""
