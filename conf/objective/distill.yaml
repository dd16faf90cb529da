# The defaults of objective=distill, written anew by `make docs`. Put your own in a --config-dir.
name: distill

# Adds so much of the mean token loss on the data's answer, or the chosen one. Unset: 0, or 1 for orpo.
sft_weight: null

# The temperature of the samples and of the loss. Unset: 1.0.
temperature: null

# The longest completion. Unset: 256.
max_new_tokens: null

# The [teacher](distill.md): a Hub id, a model's folder or a run.
teacher: null

# Its Hub branch, tag or commit.
teacher_revision: null

# How many of the teacher's likeliest tokens are kept.
top_k: 32

# The student writes the answers, and the teacher judges them.
on_policy: false
