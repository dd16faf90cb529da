# On a GPU, install flash-linear-attention: without it, the linear attention layers are slower.
# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, Qwen 3.5 4B with LoRA
  memory: 13 GB

defaults:
  - override /data: alpaca

model:
  name: Qwen/Qwen3.5-4B

data:
  # These rows hold no reasoning.
  template_args:
    enable_thinking: false

train:
  batch_size: 16
