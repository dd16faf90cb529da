# The first of two steps. ftpipe +recipe=two_step_dpo runs both.
# Two of three replies in the data are wordy, and the third is brief. It is model-written: scripts/make_recipe_data.py.
about:
  purpose: SmolLM2 135M learns to confirm meetings, on a CPU; then two_step_dpo
  memory: 3 GB

data:
  path: data/replies_train.jsonl
  eval_path: data/replies_eval.jsonl

train:
  max_steps: 25
  batch_size: 8
  lr: 8e-4
  show_answers: 3
