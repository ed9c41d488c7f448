out: runs/deeplabv3plus.multitask
keep: last
model:
  name: deeplabv3plus
  options:
    encoder: mobilenetv3_large_100.ra_in1k
    decoder: {decoder_channels: 64, decoder_atrous_rates: [2, 4, 6], decoder_aspp_dropout: 0.1}
    short_side: 224
    optimizer: muon
    learning_rate: 1.5e-3
    weight_decay: 0.05
    miss_weight: 0
data:
  class_path: surgseg.data.MultiTaskDataModule
  init_args:
    root: $SURGSEG_DATA
    fractions: {endovis2017: 0.22, endoscopy: 0.23, colorectal: 0.2, tool_boxes: 0.27, unlabelled_frames: 0.08}
    val: [endovis2015_op3, endoscapes_004, endoscapes_090, v09]
    batch_size: 48
    crop_size: [224, 288]
    samples_per_epoch: 24000
    num_workers: 4
    augmentation: {zoom: 0.6, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.4, endoscope: 0.7, grey: 0.12, extend_edges: 0.5}
trainer:
  max_epochs: 10
  precision: bf16-mixed
  gradient_clip_val: 1.0
  limit_val_batches: 0
  callbacks:
    - class_path: surgseg.training.Distillation
      init_args: {teacher: runs/dinov2.multitask}
