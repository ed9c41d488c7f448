format_version: 1
architecture: dinov2
config:
  classes:
  - instrument
  exclusive: false
  short_side: 384
  freeze_encoder: false
  optimizer: adamw
  learning_rate: 0.0003
  weight_decay: 0.01
  schedule: decay
  freeze_norms: true
  head_rate_factor: 10.0
  miss_weight: 0.0
  normalized: false
  ignore_index: null
  encoder: vit_small_patch14_reg4_dinov2
  adapter_rank: 16
  width: 128
  symmetric_classes:
  - instrument
sha256: e3a72a4c9c4637306703e2bbc4273eda6bf6151734757d23f13716b0a7531c7b
hub_weights:
  repository: timm/vit_small_patch14_reg4_dinov2.lvd142m
  revision: c04b5193082a8d5b0c4856c7937384a48136c5de
  file: model.safetensors
  sha256: dca70548ecd7b03ffba6172c4db403014511b5ee6073f9fca72ba9e6e602a25d
  prefix: net.encoder.vit.
description: 'Finds instruments in endoscopic images: the accurate tier. Downloads its encoder.'
intended_use: Laparoscopic and robotic surgery where accuracy matters more than speed, a teacher, and a start for fine-tuning.
  The file holds the adapters and the decoder. The encoder, 88 MB, is downloaded from the Hugging Face Hub the first time
  that you name this model.
data: 518 images from Endoscapes-Seg50 (Murali, Alapatt, Mascagni et al., CAMMA, Strasbourg) and from the MICCAI Endoscopic
  Vision challenges of 2015, 2017 and 2018. Three operations, with 75 more images, are the validation set. The test set
  is 123 images of ten other Endoscapes operations, endovis2015_op4 and EndoVis 2017.
training: 'From DINOv2-S with registers (Oquab et al.; Darcet et al.; Meta AI), by recipe.yaml: 12,000 samples, 45 minutes
  on one core.'
scores:
  test/iou: 0.8884
  test/dice: 0.9384
  test/endovis2015_op4/iou: 0.9135
  test/endovis2017/iou: 0.9296
terms: Research use, subject to the data sets' own terms; Endoscapes is CC BY-NC-SA 4.0, so no commercial use. Not a medical
  device. The encoder is under Apache 2.0.
