"""Fine-tuning methods, such as LoRA, which decide the parameters that train. None imports a tensor library."""
