"""Non-blocking copies from the card that arrive as late as they may: when the host next waits for the card."""

import torch
from torch._C import DisableTorchFunction

from tests.cards.simulated import operators, placement, runtime


def delay_copies_to_the_host(monkeypatch):
    on_the_way, on_card, moved = [], operators.on_card, placement._moved

    def deliver():
        with DisableTorchFunction(), torch._C._DisableTorchDispatch():
            while on_the_way:
                target, values = on_the_way.pop(0)
                target.copy_(values)

    def late(operator, inputs, args, kwargs):
        if operator is torch.ops.aten.copy_.default:
            target, source, *options = args
            if not placement.is_on_card(target) and any(options):
                on_the_way.append((target.detach(), source.detach().clone()))
                return target
            if not (placement.is_on_card(target) and placement.is_on_card(source)):
                # The card works in order, so another copy between the two sides comes after those.
                deliver()
        return on_card(operator, inputs, args, kwargs)

    def moved_in_order(tensor, to_card, *dtype, **options):
        with DisableTorchFunction():
            if to_card and not placement.is_on_card(tensor):
                deliver()
        return moved(tensor, to_card, *dtype, **options)

    def after_delivery(function):
        def call(*args, **kwargs):
            deliver()
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(operators, "on_card", late)
    monkeypatch.setattr(placement, "_moved", moved_in_order)
    for owner, name in [(torch.cuda, "synchronize"), (runtime.Event, "synchronize"), (placement, "_waits")]:
        monkeypatch.setattr(owner, name, after_delivery(getattr(owner, name)))
