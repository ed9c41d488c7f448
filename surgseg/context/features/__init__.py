"""Geometric features of the objects' shapes: the input of the rules and the learned models.

Feature names such as `needle.area` are stored in model files and exposed as `Context.measurements`, so they are fixed.
A feature that cannot be measured is NaN.
"""
