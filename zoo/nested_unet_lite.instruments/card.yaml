format_version: 1
architecture: nested_unet_lite
config:
  classes:
  - instrument
  exclusive: false
  short_side: 192
  freeze_encoder: false
  optimizer: adamw
  learning_rate: 0.0003
  weight_decay: 0.01
  schedule: decay
  freeze_norms: true
  head_rate_factor: 10.0
  normalized: false
  ignore_index: null
  encoder: resnet18
  inner_encoder: resnet10t
  widths:
  - 16
  - 16
  - 32
  - 48
  - 64
  depths:
  - 4
  - 2
  - 2
  - 2
  - 1
  norm: batch
sha256: 3291cbf454eff84441497fa006469fb34fd6e9edc2c88a95b8eb69ba77d6538e
description: Finds instruments in endoscopic images, with the small nested U-structure.
intended_use: Laparoscopic and robotic surgery, and a start for fine-tuning the nested U-structure. Check it on your own
  video.
data: '518 images from Endoscapes-Seg50 (Murali, Alapatt, Mascagni et al., CAMMA, Strasbourg) and from the MICCAI Endoscopic
  Vision challenges of 2015, 2017 and 2018. Three operations, with 75 more images, are the validation set. The test set
  is 123 images of ten other Endoscapes operations, endovis2015_op4 and EndoVis 2017. A tenth of the samples are from
  86 frames that dinov2.instruments model-labelled: two clips of AutoLaparo (Wang et al.) and four JIGSAWS trials (Gao
  et al., JHU and Intuitive Surgical).'
training: 'By rebuild.sh, with the first-stage ResNet of deeplabv3plus.instruments in the first level: 8,000 samples, 45 minutes on
  one core. It has batch norms, not the paper''s instance norms.'
scores:
  test/iou: 0.834
  test/dice: 0.9019
  test/endovis2015_op4/iou: 0.875
  test/endovis2017/iou: 0.9022
terms: Research use, subject to the data sets' own terms; Endoscapes is CC BY-NC-SA 4.0, so no commercial use. Not a medical
  device.
