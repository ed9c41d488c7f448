"""Image and mask augmentations, shared by the data sets, the models and out-of-distribution detection."""
