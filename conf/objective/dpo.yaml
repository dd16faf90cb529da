# The defaults of objective=dpo, written anew by `make docs`. Put your own in a --config-dir.
name: dpo

# DPO's own loss, or one of the two that need no reference. Takes sigmoid, orpo or simpo.
loss: sigmoid

# The rewards' scale; for orpo, the weight of the odds ratio, and for GRPO that of the KL term. Unset: 0.1, 2.0 for
# simpo, and 0 for GRPO.
beta: null

# The margin by which the chosen answer's reward should be higher. Needs objective.loss=simpo.
# gamma: 0.5

# Adds so much of the mean token loss on the data's answer, or the chosen one. Unset: 0, or 1 for orpo.
sft_weight: null
