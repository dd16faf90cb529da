# Add data.path=mine.jsonl, with reasoning_content in its messages, a reasoning column, or <think> in its answers.
about:
  purpose: Reasoning, Qwen 3 4B with LoRA on your own chains of thought
  memory: 13 GB

model:
  name: Qwen/Qwen3-4B

method:
  rank: 32
  alpha: 64

data:
  reasoning: keep

train:
  batch_size: 16
