out: runs/stcn_lite.endoscopy
keep: last
model:
  name: stcn_lite
  options:
    classes: [instrument]
    encoder: mobilenetv4_conv_small.e2400_r224_in1k
    memory: deep
    clip_length: 3
    short_side: 256
    optimizer: muon
    learning_rate: 2.0e-3
    weight_decay: 0.05
data:
  class_path: surgseg.data.TrackingDataModule
  init_args:
    root: $SURGSEG_DATA/endoscopy
    other_masks:
      anatomy: [plate, triangle, artery, duct, gallbladder, instrument]
      parts: [shaft, head]
    jigsaws: $SURGSEG_DATA/jigsaws
    val: [endovis2015_op3, endoscapes_004, endoscapes_090]
    batch_size: 4
    crop_size: [192, 256]
    samples_per_epoch: 2400
    max_gap: 8
    augmentation: {zoom: 0.5, rotation: 30, vertical_flip: 0.3, focus: 0.8, hue: 20, endoscope: 0.7, grey: 0.25, extend_edges: 0.5}
trainer:
  max_epochs: 7
  check_val_every_n_epoch: 7
  gradient_clip_val: 1.0
