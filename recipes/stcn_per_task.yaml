# Fine-tunes the result of stcn_all_tasks.yaml on one task. For another, set --data.tasks and --out.
out: runs/stcn-suturing
keep: last
model:
  name: runs/stcn-all
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    tasks: [suturing]
    test: paper
    batch_size: 4
    crop_size: [384, 384]
    max_gap: 5
    num_workers: 4
trainer:
  max_epochs: 200
