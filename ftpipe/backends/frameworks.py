"""The tensor libraries that devices compute with. Their code is named, so that it is imported only when it runs."""

from dataclasses import dataclass

from ftpipe.training.batching.plan import CHUNKED_LOSS, FAST_PATHS


@dataclass(frozen=True)
class Framework:
    backend: str
    # Returns a function that multiplies two matrices on the device, for timing it.
    matmul: str
    fast_paths: tuple[str, ...]
    packages: tuple[str, ...] = ()
    four_bit_packages: tuple[str, ...] = ()
    has_engines: bool = False
    takes_images: bool = False
    # Refuses a model, by its name and config, that the backend cannot train.
    model_check: str | None = None


FRAMEWORKS = {
    "torch": Framework(
        "ftpipe.backends.torch.backend:TorchBackend",
        "ftpipe.backends.torch.devices.base:matmul",
        FAST_PATHS,
        packages=("torch", "peft"),
        four_bit_packages=("bitsandbytes",),
        has_engines=True,
        takes_images=True,
    ),
    "mlx": Framework(
        "ftpipe.backends.mlx.backend:MlxBackend",
        "ftpipe.backends.mlx.arrays:matmul",
        (CHUNKED_LOSS,),
        model_check="ftpipe.backends.mlx.architectures:Architecture.of",
    ),
}
