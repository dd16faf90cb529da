"""The merged model as tensors by name, each made when it is asked for."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.weights.adapter_deltas import AdapterDeltas
from ftpipe.exporters.weights.as_trained import DTYPES, AsTrained
from ftpipe.models.layers import stays_in_fp32
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.reporting import Reporter
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.weight_mapping import Group


class MergedTensors(Mapping[str, Tensor]):
    """Named as in the base's files, in `precision` or else the run's.

    Reading in order reads each of the base's tensors once.
    A QLoRA adapter is merged into the dequantized weights that it was trained on, not the original ones.
    """

    def __init__(self, trained: ExportInputs, reporter: Reporter, precision: str | None = None) -> None:
        self.dtype = DTYPES[precision or trained.precision]
        self.base = BaseWeights.of(
            trained.base, trained.trust_remote_code, trained.chat_token_ids, self.dtype, reporter
        )
        self._learned = AdapterDeltas(trained, self.base)
        self._as_trained = AsTrained(self.base, trained.quantization)
        # Each tensor's shape and dtype, on the meta device.
        self.blanks: dict[str, Tensor] = {}
        self._groups: dict[str, Group] = {}
        self._made: dict[str, Tensor] = {}
        self._apart = self._adapted_apart()
        # transformers has one switch for all ties, so one that has to go takes the others with it.
        self.is_untied = self.base.was_untied or bool(self._apart)
        # The tied weights that the files lack and that are now written too, each with the name that they hold.
        self._copies: dict[str, str] = {}
        for name in self.base.aliases if self._apart else ():
            if (stored := self.base.stored_alias(name)) and not self.base.is_stored(name):
                self._copies[name], self.blanks[name] = stored, self._blank(name, self.base.tensors[name])
        homeless = set(self._learned.changes).difference(self._copies)
        for group in self.base.groups:
            blanks = {name: self._blank(name, stored) for name, stored in self.base.blanks(group).items()}
            homeless -= {self._changed_as(name) for name in blanks if name in self.base.tensors}
            blanks = group.as_stored(blanks)
            self.blanks |= blanks
            self._groups |= dict.fromkeys(blanks, group)
        if homeless:
            raise FtpipeError(
                f"{trained.weights_file} changes {min(homeless)}, which {trained.base.name} does not have."
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self.blanks)

    def __len__(self) -> int:
        return len(self.blanks)

    def __contains__(self, name: object) -> bool:
        return name in self.blanks

    def __getitem__(self, name: str) -> Tensor:
        if name in self._copies:
            return self._merged(name, self.base.tensor(self._copies[name]))
        if name not in self._made:
            self._made.clear()
            group = self._groups[name]
            tensors = self.base.blanks(group)
            if not all(self._learned.replaces(self._changed_as(each)) for each in tensors):
                tensors = self.base.read(group)
            self._made = group.as_stored({each: self._merged(each, tensors.pop(each)) for each in list(tensors)})
        return self._made.pop(name)

    def _merged(self, name: str, tensor: Tensor) -> Tensor:
        blank, is_transposed = self._blank(name, tensor), self.base.is_transposed(name)
        tensor = self._as_trained(name, tensor)
        if (changed := self._changed_as(name)) in self._learned.changes:
            tensor = self._learned.applied(changed, tensor, is_transposed, blank.dtype)
        if tensor.shape != blank.shape:
            raise FtpipeError(f"The trained {name} has the shape {[*tensor.shape]}, and the model's {[*blank.shape]}.")
        tensor = tensor.to(blank.dtype)
        if blank.dtype == torch.float16 and tensor.isinf().any():
            raise FtpipeError(
                f"The merged {name} is too large for fp16. Use export.precision=bf16 or fp32; "
                "for GGUF, set device.precision to one of those."
            )
        return tensor

    def _blank(self, name: str, stored: Tensor) -> Tensor:
        """Return a tensor's shape and dtype. An unused one, such as a server's draft head, is carried along."""
        like = self.base.tensors.get(name)
        dtype = self.dtype if like is None else like.dtype
        if dtype.is_floating_point and stays_in_fp32(self.base.model, name, self.dtype):
            dtype = torch.float32
        return torch.empty((stored if like is None else like).shape, dtype=dtype, device="meta")

    def _adapted_apart(self) -> set[str]:
        """Return the weights that several blocks share, as in Zamba, while each block has an adapter of its own."""
        table, changes = self.base.model.get_input_embeddings().weight, self._learned.changes
        shared = [name for name in changes if len(self.base.aliases.get(name, [])) > 1]
        adapted = [name for name in shared if self.base.tensors[name] is not table and not self._learned.replaces(name)]
        return {alias for name in adapted for alias in self.base.aliases[name]}

    def _changed_as(self, name: str) -> str:
        """Return the one name under which the checkpoint holds a weight that may be tied."""
        if name in self._apart:
            return name
        return next((alias for alias in self.base.aliases.get(name, []) if alias in self._learned.changes), name)
