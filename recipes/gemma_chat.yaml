# The model is gated: accept its licence, then run 'hf auth login'.
# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, Gemma 3 1B with LoRA, for a small GPU or a Mac
  memory: 6 GB

defaults:
  - override /data: alpaca

model:
  name: google/gemma-3-1b-it

train:
  batch_size: 16
