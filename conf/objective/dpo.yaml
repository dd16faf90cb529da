# The defaults of objective=dpo, written anew by `make docs`. Put your own in a --config-dir.
name: dpo

# The preference loss. sigmoid is standard DPO. orpo and simpo need no reference model. Takes sigmoid, orpo or simpo.
loss: sigmoid

# For DPO, SimPO and KTO, the scale of the implicit reward. For ORPO, the weight of the odds-ratio term. For GRPO, the
# weight of the KL term. Unset: 2.0 for SimPO, 0 for GRPO, and otherwise 0.1.
beta: null

# SimPO's margin: how much higher the chosen answer's reward should be than the rejected one's. Needs
# objective.loss=simpo.
# gamma: 0.5

# The weight of an added SFT loss on the data's answer, or on a pair's chosen answer. Unset: 1 for orpo, and otherwise
# 0.
sft_weight: null
