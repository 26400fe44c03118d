"""The Numba kernels, for inference on a CPU. They know nothing of networks.

A `program` is a table of instructions, which a `thread_pool` runs in one native call. Every output is summed in one
fixed order, so its bits never depend on the other rows of the batch or on the number of threads.
"""
