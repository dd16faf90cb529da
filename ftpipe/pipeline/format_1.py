"""What the keys of store format 1 have fixed for good."""

# Format 1 put these into keys even at their defaults. Every later setting is left out there, so this never grows.
KEYED_AT_DEFAULT = frozenset(
    """
    seed model.trust_remote_code device.kind device.precision device.master_weights export.quantization
    method.name method.rank method.alpha method.rslora method.dropout method.double_quant method.unfreeze_rank_ratio
    data.streaming data.shuffle_buffer data.reasoning data.overflow data.broken_rows data.template_date
    objective.name objective.loss objective.gamma
    train.batch_size train.shuffle train.optimizer train.schedule train.min_lr train.decay_ratio train.weight_decay
    train.max_grad_norm train.loss_scale train.loss_scale_start train.loss_scale_window train.loss_scale_factor
    train.loss_scale_min train.loss_scale_max
    """.split()  # noqa: SIM905
)
