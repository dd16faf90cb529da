# Rows have user and assistant columns:
#   ftpipe +recipe=persona vars.user_name=Ada data.path=mine.jsonl
# Add data.reasoning=keep to train chain of thought too.
about:
  purpose: A personal assistant, Qwen 2.5 7B with LoRA on your own chats
  memory: 20 GB

defaults:
  - override /model: qwen2_5_7b
  - override /method: lora

vars:
  user_name: ???

data:
  system: >-
    You are ${vars.user_name}'s personal assistant.
    Answer from what you know of ${vars.user_name}'s life, work and preferences.
  reasoning: strip

method:
  rank: 8
  alpha: 16
  dropout: 0.1

device:
  gradient_checkpointing: true

train:
  epochs: 3
  batch_size: 4
  lr: 2e-4
  schedule: cosine
  weight_decay: 1e-4
  max_grad_norm: 0.3
  save_every: 5
  keep_checkpoints: 2

seed: 42
