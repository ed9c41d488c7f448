out: runs/dinov2.multitask
keep: last
model:
  name: dinov2
  options: {adapter_rank: 32, width: 192, short_side: 320, learning_rate: 1.0e-3, weight_decay: 0.05, miss_weight: 0}
data:
  class_path: surgseg.data.MultiTaskDataModule
  init_args:
    root: $SURGSEG_DATA
    fractions: {endovis2017: 0.25, endoscopy: 0.27, colorectal: 0.23, tool_boxes: 0.25}
    val: [endovis2015_op3, endoscapes_004, endoscapes_090, v09]
    batch_size: 32
    crop_size: [288, 352]
    samples_per_epoch: 16000
    num_workers: 4
    augmentation: {zoom: 0.6, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.4, endoscope: 0.7, grey: 0.12, extend_edges: 0.5}
trainer:
  max_epochs: 6
  precision: bf16-mixed
  gradient_clip_val: 1.0
  limit_val_batches: 0
