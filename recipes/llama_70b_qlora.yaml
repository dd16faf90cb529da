# The model is gated: accept its licence, then run 'hf auth login'. Loading takes 45 GB of main memory for each GPU.
# It has run on two CPU processes with a tiny model, not on two GPUs.
about:
  purpose: Chat, Llama 3.3 70B with QLoRA and FSDP, for two 48 GB GPUs
  memory: 2 × 32 GB

defaults:
  - override /method: qlora
  - override /data: alpaca
  - override /engine: fsdp

model:
  name: meta-llama/Llama-3.3-70B-Instruct

train:
  batch_size: 16
