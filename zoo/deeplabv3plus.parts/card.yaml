format_version: 1
architecture: deeplabv3plus
config:
  classes:
  - shaft
  - head
  exclusive: true
  short_side: 224
  freeze_encoder: false
  optimizer: adamw
  learning_rate: 0.00015
  weight_decay: 0.01
  schedule: decay
  freeze_norms: true
  head_rate_factor: 20.0
  miss_weight: 0.0
  normalized: false
  ignore_index: null
  encoder: resnet18
  decoder:
    encoder_depth: 4
    decoder_channels: 64
    decoder_atrous_rates:
    - 2
    - 4
    - 6
    decoder_aspp_separable: false
    decoder_aspp_dropout: 0.1
sha256: 2eea71cfabddb4ec84180086a0fc0e5a3e3953caa616ce39155bc81e6336b634
description: Tells an instrument's shaft from its head, which is the wrist and jaws.
intended_use: Laparoscopic and robotic surgery in colour, and a start for fine-tuning. Check it on your own video.
data: 225 images with parts from the MICCAI Endoscopic Vision challenges of 2015 and 2017; a script recovered the labels
  of 105 of them from tinted overlays. 368 more have only binary masks, from Endoscapes-Seg50 (Murali, Alapatt, Mascagni
  et al., CAMMA, Strasbourg) and EndoVis 2018. The test set is the 40 images of endovis2015_op4.
training: 'From the first stage of deeplabv3plus.instruments, by rebuild.sh: 19,200 samples, then 4,800 in which a dinov2
  teacher model-labelled the parts within the binary masks. An hour on one core, with the teacher.'
scores:
  test/iou: 0.7281
  test/dice: 0.8244
  test/iou/shaft: 0.8129
  test/iou/head: 0.6432
terms: Research use, subject to the data sets' own terms; Endoscapes is CC BY-NC-SA 4.0, so no commercial use. Not a medical
  device.
