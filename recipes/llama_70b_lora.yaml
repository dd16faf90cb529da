# On each node, add engine.rendezvous=NODE0:29500 and engine.node_rank=0 or 1; or start it with srun.
# It has run on two CPU processes with a tiny model, not on GPUs.
about:
  purpose: Chat, Llama 3.3 70B with LoRA and FSDP on two nodes
  memory: 16 × 21 GB

defaults:
  - override /method: lora
  - override /data: alpaca
  - override /engine: fsdp

model:
  name: meta-llama/Llama-3.3-70B-Instruct

engine:
  nodes: 2

device:
  gradient_checkpointing: true

train:
  batch_size: 128
