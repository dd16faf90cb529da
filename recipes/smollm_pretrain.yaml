# Add data.path=FOLDER, with text or Markdown files, or rows with a text column. Long documents are split.
about:
  purpose: Continued pretraining, all of SmolLM2 360M on your own documents
  memory: 9 GB

defaults:
  - override /method: full

model:
  name: HuggingFaceTB/SmolLM2-360M

data:
  max_length: 2048

train:
  epochs: 1
  batch_size: 32
  lr: 1e-4
  # The rate holds until the last fifth, so that 'ftpipe continue' can add more.
  schedule: wsd
  weight_decay: 0.1
