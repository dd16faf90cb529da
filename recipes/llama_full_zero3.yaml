# It has run on two CPU processes with a tiny model, not on GPUs.
# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, all of Llama 3.1 8B with ZeRO-3 on one node
  memory: 8 × 26 GB

defaults:
  - override /model: llama3_1_8b
  - override /method: full
  - override /data: alpaca
  - override /engine: zero3

device:
  gradient_checkpointing: true

train:
  batch_size: 128
  save_minutes: 30
  keep_checkpoints: 1
