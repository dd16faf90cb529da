# The model is gated: accept its licence, then run 'hf auth login'.
# Add data.path=pairs.jsonl. To start from your own fine-tune, add model.name=RUN.
about:
  purpose: Preferences, Llama 3.1 8B with QLoRA and DPO on your own pairs
  memory: 11 GB

defaults:
  - override /model: llama3_1_8b
  - override /method: qlora
  - override /objective: dpo

train:
  batch_size: 32
  lr: 1e-5
  warmup_ratio: 0.1
