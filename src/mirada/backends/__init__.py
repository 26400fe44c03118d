"""The two places where weights can live and a graph can run: `cpu`, on the kernels, and `pytorch`."""
