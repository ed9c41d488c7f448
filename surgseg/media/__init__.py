"""Video and image I/O, region-of-interest detection and drawing. Does not import torch."""
