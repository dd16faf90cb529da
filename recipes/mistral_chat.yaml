# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, Mistral 7B v0.3 with QLoRA, for one 12 GB GPU
  memory: 9 GB

defaults:
  - override /method: qlora
  - override /data: alpaca

model:
  name: mistralai/Mistral-7B-Instruct-v0.3

train:
  batch_size: 16
