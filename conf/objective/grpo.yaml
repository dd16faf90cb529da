# The defaults of objective=grpo, written anew by `make docs`. Put your own in a --config-dir.
name: grpo

# The rewards' scale; for orpo, the weight of the odds ratio, and for GRPO that of the KL term. Unset: 0.1, 2.0 for
# simpo, and 0 for GRPO.
beta: null

# The [rewards](grpo.md#rewards): exact, number, regex, tool_call, json, rouge, format, length, or FILE.py:NAME, which a
# recipe cannot name.
rewards: null

# A weight for each reward. Unset: 1.
reward_weights: null

# For the reward regex: the pattern whose first group is compared. Unset: GSM8K's ####.
answer_regex: null

# For the reward format: the pattern that a whole completion must match. Unset: reasoning, then an answer.
format_regex: null

# For the reward length: how long a completion may be at no cost. Unset: 80% of objective.max_new_tokens.
target_tokens: null

# Completions for each prompt.
samples: 8

# The temperature of the samples and of the loss. Unset: 1.0.
temperature: null

# The longest completion. Unset: 256.
max_new_tokens: null

# The loss is a mean over the step's tokens, within each completion first, or over the most that there can be. Takes
# dapo, grpo or dr_grpo.
averaging: dapo

# Learn nothing from a completion that reached the limit.
mask_cut_off: false
