# The model is gated: accept its licence, then run 'hf auth login'.
# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, Llama 3.1 8B with QLoRA, for one 24 GB GPU
  memory: 11 GB

defaults:
  - override /model: llama3_1_8b
  - override /method: qlora
  - override /data: alpaca

method:
  rank: 16
  alpha: 32
  double_quant: true

train:
  batch_size: 16
  schedule: cosine
  save_every: 200
