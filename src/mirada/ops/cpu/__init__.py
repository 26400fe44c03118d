"""The operations as Numba kernels, for inference on a CPU.

A forward pass is recorded once (`recording`) as a table of instructions (`program`), which a team of threads (`team`)
replays in one native call. Every output is summed in one fixed order, so its bits never depend on the other rows of
the batch or on the number of threads.
"""
