# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, Gemma 4 E4B with LoRA
  memory: 20 GB

defaults:
  - override /data: alpaca

model:
  name: google/gemma-4-E4B-it

train:
  batch_size: 16
