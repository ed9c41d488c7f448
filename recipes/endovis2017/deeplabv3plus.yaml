# For `surgseg cross-validate`: the real-time network on the three tasks, from ImageNet weights.
out: runs/deeplabv3plus-endovis2017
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
  class_path: surgseg.data.EndoVis2017DataModule
  init_args:
    root: $SURGSEG_DATA/endovis2017
    task: multitask
    batch_size: 32
    crop_size: [224, 288]
    samples_per_epoch: 16000
    num_workers: 3
    augmentation: {zoom: 0.5, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.6, endoscope: 0.5, grey: 0.05, extend_edges: 0.5}
trainer:
  max_epochs: 4
  precision: bf16-mixed
  gradient_clip_val: 1.0
  limit_val_batches: 0
