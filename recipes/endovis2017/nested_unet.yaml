# For `surgseg cross-validate`: the second paper's network on the three tasks at once, from ImageNet weights.
out: runs/nested_unet-multitask-endovis2017
keep: last
model:
  name: nested_unet
  options:
    encoder: resnet18.a1_in1k
    inner_encoder: resnet34.a1_in1k
    norm: batch
    short_side: 256
    learning_rate: 1.0e-3
    weight_decay: 0.05
data:
  class_path: surgseg.data.EndoVis2017DataModule
  init_args:
    root: $SURGSEG_DATA/endovis2017
    task: multitask
    batch_size: 24
    crop_size: [256, 320]
    samples_per_epoch: 9000
    num_workers: 3
    augmentation: {zoom: 0.5, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.6, endoscope: 0.5, grey: 0.05, extend_edges: 0.5}
trainer:
  max_epochs: 4
  precision: bf16-mixed
  gradient_clip_val: 1.0
  limit_val_batches: 0
