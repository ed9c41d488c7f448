format_version: 1
architecture: deeplabv3plus
config:
  classes:
  - instrument
  exclusive: false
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
sha256: 9321b1d5e8b7686a5ef82543ecd30871cfd27dbc5180b621984ce048ea46b534
description: Finds instruments in endoscopic images.
intended_use: Laparoscopic and robotic surgery, and a start for fine-tuning. Check it on your own video.
data: '518 images from Endoscapes-Seg50 (Murali, Alapatt, Mascagni et al., CAMMA, Strasbourg) and from the MICCAI Endoscopic
  Vision challenges of 2015, 2017 and 2018. Three operations, with 75 more images, are the validation set. The test set
  is 123 images of ten other Endoscapes operations, endovis2015_op4 and EndoVis 2017. In the second stage, 15% of the
  samples are from 86 frames that dinov2.instruments model-labelled: two clips of AutoLaparo (Wang et al.) and four JIGSAWS
  trials (Gao et al., JHU and Intuitive Surgical).'
training: 'From ImageNet weights, by rebuild.sh: 72,000 samples, then 18,000 with smoke, blood, glare, blur, borders,
  text and grey video. Two hours on one core.'
scores:
  test/iou: 0.8649
  test/dice: 0.9245
  test/endovis2015_op4/iou: 0.8851
  test/endovis2017/iou: 0.9168
terms: Research use, subject to the data sets' own terms; Endoscapes is CC BY-NC-SA 4.0, so no commercial use. Not a medical
  device.
