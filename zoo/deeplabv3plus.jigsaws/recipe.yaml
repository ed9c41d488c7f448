out: runs/deeplabv3plus.jigsaws
keep: last
model:
  name: deeplabv3plus
  options:
    classes: [leftgrasper, rightgrasper, needle, thread, ring]
    encoder: resnet18.a1_in1k
    decoder: {encoder_depth: 4, decoder_channels: 64, decoder_atrous_rates: [2, 4, 6], decoder_aspp_separable: false, decoder_aspp_dropout: 0.1}
    optimizer: muon
    learning_rate: 3.0e-3
    miss_weight: 0
    weight_decay: 0.03
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: [Suturing_S05_T02, Knot_Tying_S03_T02]
    synthetic: 0.03
    batch_size: 8
    crop_size: [224, 224]
    samples_per_epoch: 2400
trainer:
  max_epochs: 4
  check_val_every_n_epoch: 4
  gradient_clip_val: 1.0
