# For `surgseg cross-validate`: one network for the three tasks, from DINOv2-S.
out: runs/dinov2-endovis2017
keep: last
model:
  name: dinov2
  options:
    adapter_rank: 32
    width: 192
    short_side: 384
    learning_rate: 1.0e-3
    weight_decay: 0.05
    miss_weight: 0
    symmetric_classes: [instrument, shaft, wrist, claspers, bipolar_forceps, prograsp_forceps, large_needle_driver,
      vessel_sealer, grasping_retractor, monopolar_curved_scissors, other]
data:
  class_path: surgseg.data.EndoVis2017DataModule
  init_args:
    root: $SURGSEG_DATA/endovis2017
    task: multitask
    batch_size: 16
    crop_size: [352, 416]
    samples_per_epoch: 6000
    num_workers: 3
    augmentation: {zoom: 0.5, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.6, endoscope: 0.5, grey: 0.05, extend_edges: 0.5}
trainer:
  max_epochs: 4
  precision: bf16-mixed
  gradient_clip_val: 1.0
  limit_val_batches: 0
