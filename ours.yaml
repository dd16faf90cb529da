# Imported from theirs.yaml, a config for Axolotl.
# Cannot be done:
#   data.path=???: Fill in data.path: the config names no data.
# Differs in meaning:
#   The precision is bf16 where the device has it. device.precision=fp32 rules that out.
#   train.batch_size=1: That is 1 × 1 on one device. If you train on more, import with --devices N.
model:
  name: org/model
method:
  name: full
data:
  path: ???
  eval_rows: 0
  max_length: 512
  overflow: drop
train:
  epochs: 1
  batch_size: 1
  lr: 0.0001
  schedule: cosine
  warmup_ratio: 0.03
