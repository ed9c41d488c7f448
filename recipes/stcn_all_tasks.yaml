# The first paper's STCN on all three tasks. Continue with stcn_per_task.yaml. Needs a GPU.
# The paper starts from the original STCN: save STCN.from_original(...) and give that folder as --model.name.
out: runs/stcn-all
keep: last
model:
  name: stcn
  options:
    classes: [leftgrasper, rightgrasper, needle, thread, ring]
    encoder: resnet50.a1_in1k
    value_encoder: resnet18.a1_in1k
    optimizer: adam
    learning_rate: 1.0e-5
    weight_decay: 1.0e-7
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    test: paper
    batch_size: 4
    crop_size: [384, 384]
    max_gap: 5
    num_workers: 4
trainer:
  max_epochs: 500
