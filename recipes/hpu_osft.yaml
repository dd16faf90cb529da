# It has run on a simulated Gaudi only: check your machine with 'ftpipe doctor' first.
# For your own data, add data.path=mine.jsonl.
about:
  purpose: Chat, Llama 3.1 8B with OSFT on eight Gaudi HPUs
  memory: 8 × 36 GB

defaults:
  - hpu_sft
  - override /method: osft

method:
  unfreeze_rank_ratio: 0.25

train:
  lr: 5e-6
