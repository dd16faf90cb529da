"""Training objectives: SFT, DPO, KTO, GRPO and distillation. None imports a tensor library."""
