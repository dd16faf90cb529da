# scripts/draw_dials.py draws the pictures. The held-out dials are other pictures.
about:
  purpose: Images, SmolVLM 256M learns to read which way a dial's needle points, in minutes on a CPU
  memory: 4 GB

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct

data:
  path: data/dials/train.jsonl
  eval_path: data/dials/eval.jsonl
  # One tile for each picture. The model's own setting would enlarge it to seventeen.
  max_pixels: 262144

train:
  epochs: 4
  batch_size: 8
  lr: 1e-3
  show_answers: 3

eval:
  score: choice
