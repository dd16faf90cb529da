# The reward is the right final number, with a little for writing it after #### and a little off for running long.
about:
  purpose: Rewards, Qwen 2.5 1.5B with LoRA and GRPO on GSM8K
  memory: 7 GB

defaults:
  - override /data: gsm8k
  - override /objective: grpo

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:
  system: "Solve the problem step by step. End with a line that holds #### and the final number."
  eval_rows: 256

objective:
  rewards: [number, format, length]
  reward_weights: [1, 0.2, 0.2]
  format_regex: .+####\s*-?[\d,.]+
  max_new_tokens: 512

train:
  max_steps: 300
  batch_size: 16
  lr: 2e-5
  schedule: constant
  eval_every: 50
  result: best
