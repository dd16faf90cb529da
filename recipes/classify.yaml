# The data is model-written: scripts/make_recipe_data.py. No phrasing of the test rows occurs in training.
about:
  purpose: SmolLM2 135M sorts support tickets into six teams, in minutes on a CPU
  memory: 3 GB

data:
  path: data/tickets_train.csv
  eval_path: data/tickets_test.csv
  columns:
    prompt: text
    answer: team

eval:
  score: choice
