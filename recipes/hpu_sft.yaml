# It has run on a simulated Gaudi only: check your machine with 'ftpipe doctor' first.
# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, all of Llama 3.1 8B on eight Gaudi HPUs
  memory: 8 × 41 GB

defaults:
  - override /model: llama3_1_8b
  - override /method: full
  - override /data: alpaca
  - override /device: hpu
  - override /engine: fsdp

device:
  compile: true
  max_tokens: 8192
  gradient_checkpointing: true

train:
  batch_size: 128
  # Similar lengths in a step mean fuller micro-batches and fewer compiled shapes.
  length_groups: 8
