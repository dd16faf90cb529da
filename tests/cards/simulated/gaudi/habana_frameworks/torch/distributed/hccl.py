import os

import torch

from tests.cards.simulated.runtime import collectives_over_gloo

if int(os.environ.get("WORLD_SIZE", "1")) > 1:
    torch.hpu.set_device(int(os.environ["LOCAL_RANK"]))
collectives_over_gloo("hccl")
