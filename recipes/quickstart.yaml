# The data is model-written: scripts/make_recipe_data.py. No evaluation name or place occurs in training.
about:
  purpose: SmolLM2 135M turns notes into JSON, in two minutes on a CPU
  memory: 3 GB

data:
  path: data/notes_train.jsonl
  eval_path: data/notes_eval.jsonl

train:
  max_steps: 30
  batch_size: 8
  lr: 5e-4
  show_answers: 3

eval:
  score: auto
