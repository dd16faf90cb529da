# The second step. two_step_sft runs first, and its result is the model. The pairs prefer the brief reply.
about:
  purpose: DPO makes the wordy replies of two_step_sft brief, on a CPU
  memory: 3 GB

defaults:
  - override /objective: dpo

model:
  recipe: two_step_sft

data:
  path: data/reply_pairs_train.jsonl
  eval_path: data/reply_pairs_eval.jsonl

objective:
  beta: 0.1
  # Keeps the chosen replies likely, where DPO alone can lower both sides.
  sft_weight: 0.5

train:
  max_steps: 10
  batch_size: 8
  lr: 1e-4
  show_answers: 3
