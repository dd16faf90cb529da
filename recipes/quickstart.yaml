# The data is model-written: scripts/make_recipe_data.py. No evaluation name or place occurs in training.
about:
  purpose: SmolLM2 135M turns notes into JSON, in two minutes on a CPU
  memory: 3 GB

data:
  path: data/notes_train.jsonl
  # A part of the rows is enough for this task, and keeps the run short.
  split: train[:80]
  eval_path: data/notes_eval.jsonl

train:
  show_answers: 3

eval:
  score: auto
