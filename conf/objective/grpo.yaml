# The defaults of objective=grpo, written anew by `make docs`. Put your own in a --config-dir.
name: grpo

# For DPO, SimPO and KTO, the scale of the implicit reward. For ORPO, the weight of the odds-ratio term. For GRPO, the
# weight of the KL term. Unset: 2.0 for SimPO, 0 for GRPO, and otherwise 0.1.
beta: null

# The [rewards](grpo.md#rewards): exact, tool_call, json, number, math, regex, rouge, format, length, or your own
# function as FILE.py:NAME. A recipe cannot name a function.
rewards: null

# A weight for each reward. Unset: 1.
reward_weights: null

# For the regex reward: a pattern whose first group must be the same in the completion and in the row's answer. Unset:
# the pattern of GSM8K's ####.
answer_regex: null

# The pattern that a whole completion must match for the format reward. Unset: reasoning, then an answer.
format_regex: null

# The longest completion that the length reward does not penalize. Unset: 80% of objective.max_new_tokens.
target_tokens: null

# The number of completions sampled for each prompt.
samples: 8

# The temperature for sampling, which also scales the logits in the loss. Unset: 1.0.
temperature: null

# The most tokens in a completion. Unset: 256.
max_new_tokens: null

# How the token losses are averaged. dapo divides by the step's completion tokens. grpo averages within each completion
# first. dr_grpo divides by completions × objective.max_new_tokens. Takes dapo, grpo or dr_grpo.
averaging: dapo

# Leave completions that reached objective.max_new_tokens out of the loss.
mask_cut_off: false
