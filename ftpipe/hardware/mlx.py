"""Apple silicon, through MLX."""

import importlib.util
import platform

from ftpipe.hardware.base import DeviceInfo, DeviceType


class Mlx(DeviceType):
    label, framework, four_bit_format = "MLX", "mlx", "mlx"
    enough_tokens = 4096
    # On Metal as on a CPU, MLX differentiates attention through its unfused form.
    keeps_attention_scores = True

    def find(self) -> DeviceInfo:
        missing = [name for name in ("mlx", "mlx_lm") if importlib.util.find_spec(name) is None]
        obstacle = f"the package {missing[0]} is missing (run: pip install '.[mlx]' in a clone)" if missing else ""
        return DeviceInfo(obstacle=obstacle, has_bf16=self.is_expected())

    def is_expected(self) -> bool:
        return platform.system() == "Darwin" and platform.machine() == "arm64"

    def why_picked(self, found: DeviceInfo) -> str:
        return "this is Apple silicon"
