# The defaults of objective=kto, written anew by `make docs`. Put your own in a --config-dir.
name: kto

# For DPO, SimPO and KTO, the scale of the implicit reward. For ORPO, the weight of the odds-ratio term. For GRPO, the
# weight of the KL term. Unset: 2.0 for SimPO, 0 for GRPO, and otherwise 0.1.
beta: null

# The loss weight of a row rated good. If both weights are unset, they balance the good rows against the bad ones. If
# only one is unset, it is 1.
desirable_weight: null

# The loss weight of a row rated bad.
undesirable_weight: null

# Balance KTO's good and bad rows among those that the run reaches, as the stored runs of 0.1.0 do, and not in the whole
# data.
legacy_weights: false
