# Add data.path=mine.jsonl, with reasoning_content in its messages, a reasoning column, or <think> in its answers.
# The model is published in MXFP4. Its experts are turned into nf4 while loading.
about:
  purpose: Reasoning, gpt-oss 20B with QLoRA on your own chains of thought
  memory: 20 GB

defaults:
  - override /method: qlora

model:
  name: openai/gpt-oss-20b

data:
  reasoning: keep

device:
  gradient_checkpointing: true

train:
  batch_size: 16
  save_every: 200
