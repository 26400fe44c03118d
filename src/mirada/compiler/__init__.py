"""From the network's own code to a graph that a backend can run: `tracing` records it, and `rewriting` speeds it up."""
