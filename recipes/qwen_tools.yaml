# Add data.path=mine.jsonl, with OpenAI messages and tools, or ShareGPT with function turns.
about:
  purpose: Tool calls, Qwen 2.5 7B with QLoRA on your own conversations
  memory: 10 GB

defaults:
  - override /model: qwen2_5_7b
  - override /method: qlora

train:
  batch_size: 16
