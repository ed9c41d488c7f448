# The second paper's settings. `surgseg cross-validate` runs them for each task and fold. Needs a GPU.
out: runs/nested_unet-endovis2017
keep: last
model:
  name: nested_unet
  options:
    encoder: resnet18.a1_in1k
    inner_encoder: resnet34.a1_in1k
    short_side: null
    optimizer: adamw
    learning_rate: 1.0e-4
    schedule: constant
data:
  class_path: surgseg.data.EndoVis2017DataModule
  init_args:
    root: $SURGSEG_DATA/endovis2017
    task: binary
    fold: 0
    batch_size: 2
    crop_size: [1024, 1280]
    num_workers: 4
trainer:
  max_epochs: 100
