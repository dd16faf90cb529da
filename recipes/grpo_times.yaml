# The data is model-written: scripts/make_recipe_data.py. The held-out notes have other names and places.
# The model is never shown an answer. It is rewarded for naming the note's time, and for saying nothing else.
about:
  purpose: Rewards, SmolLM2 135M learns by GRPO to answer with a meeting's time alone, in minutes on a CPU
  memory: 3 GB

defaults:
  - override /objective: grpo

data:
  path: data/notes_train.jsonl
  eval_path: data/notes_eval.jsonl
  columns:
    prompt: "{prompt}\n\nAt what time is the meeting? Reply with the time only."
    answer: completion

objective:
  rewards: [regex, format, length]
  answer_regex: (\d+(?::\d\d)?[ap]m|noon)
  format_regex: (\d+(:\d\d)?[ap]m|noon)\.?
  target_tokens: 6
  max_new_tokens: 20

train:
  max_steps: 24
  batch_size: 8
  lr: 2e-4
  eval_every: 8
  show_answers: 3
