"""PyTorch's own flight recorder dumps.

On the way in, `decode` reduces a file to a checked `Dump` inside the `sandbox`, `naming` finds its rank, and `reader`
turns the dumps of a run into traces. On the way out, `writer` makes a dump and `export` fits it to torchfrtrace.
"""
