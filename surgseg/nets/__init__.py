"""Plain `nn.Module` networks: no Lightning, no file access and no state between calls.

Module attribute names are state-dict keys, so renaming one breaks saved weights.
"""
