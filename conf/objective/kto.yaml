# The defaults of objective=kto, written anew by `make docs`. Put your own in a --config-dir.
name: kto

# The rewards' scale; for orpo, the weight of the odds ratio, and for GRPO that of the KL term. Unset: 0.1, 2.0 for
# simpo, and 0 for GRPO.
beta: null

# A good row's weight. With both weights unset, good and bad rows count equally in all; else, unset is 1.
desirable_weight: null

# A bad row's weight.
undesirable_weight: null
