# The experts are quantized and adapted. The routers stay as they are.
# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, the Qwen 3 30B-A3B mixture of experts with QLoRA
  memory: 24 GB

defaults:
  - override /method: qlora
  - override /data: alpaca

model:
  name: Qwen/Qwen3-30B-A3B

data:
  # These rows hold no reasoning.
  template_args:
    enable_thinking: false

device:
  gradient_checkpointing: true

train:
  batch_size: 16
  save_every: 200
