# The defaults of objective=distill, written anew by `make docs`. Put your own in a --config-dir.
name: distill

# The weight of an added SFT loss on the data's answer, or on a pair's chosen answer. Unset: 1 for orpo, and otherwise
# 0.
sft_weight: null

# The temperature for sampling, which also scales the logits in the loss. Unset: 1.0.
temperature: null

# The most tokens in a completion. Unset: 256.
max_new_tokens: null

# The [teacher](distill.md): a Hub id, a model's folder or a run.
teacher: null

# The teacher's Hub branch, tag or commit.
teacher_revision: null

# How many of the teacher's likeliest tokens are kept at each position.
top_k: 32

# Train on answers that the student samples and the teacher scores, instead of on the data's answers.
on_policy: false
