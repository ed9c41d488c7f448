out: runs/deeplabv3plus.instruments-first
keep: last
model:
  name: deeplabv3plus
  options:
    classes: [instrument]
    encoder: resnet18.a1_in1k
    decoder: {encoder_depth: 4, decoder_channels: 64, decoder_atrous_rates: [2, 4, 6], decoder_aspp_separable: false, decoder_aspp_dropout: 0.1}
    short_side: 224
    optimizer: muon
    learning_rate: 1.5e-3
    miss_weight: 0
    weight_decay: 0.05
data:
  class_path: surgseg.data.FolderDataModule
  init_args:
    root: $SURGSEG_DATA/endoscopy
    val: [endovis2015_op3, endoscapes_004, endoscapes_090]
    batch_size: 12
    crop_size: [192, 256]
    samples_per_epoch: 2400
    augmentation: {zoom: 0.5, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.4}
trainer:
  max_epochs: 30
  precision: bf16-mixed
  gradient_clip_val: 1.0
