"""The torch implementations of the fine-tuning methods: full, LoRA with its variants, and OSFT."""
