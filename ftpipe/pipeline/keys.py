"""What identifies a piece of work, and how to say why it differs from work already done."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from ftpipe.pipeline.digests import digest_of


@dataclass(frozen=True)
class Task:
    kind: str
    # Raised whenever the same spec and inputs would give another result.
    version: int
    spec: dict[str, Any]
    # Digests and upstream keys, under names that read well before "changed".
    inputs: dict[str, Any]

    @cached_property
    def record(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(asdict(self))))

    @cached_property
    def key(self) -> str:
        return digest_of(self.record)[:32]

    def why_new(self, earlier: Iterable[dict[str, Any]]) -> str:
        """Name what sets this task apart from the most similar earlier one."""
        changes = min((self._changes_since(record) for record in earlier), key=len, default=None)
        # With many changes, the earlier task was other work, and naming them would explain nothing.
        return f"{', '.join(changes)} changed" if changes and len(changes) <= 3 else "not in the cache"

    def _changes_since(self, earlier: dict[str, Any]) -> list[str]:
        changes = [] if earlier.get("version") == self.version else ["ftpipe's version"]
        for part in ("spec", "inputs"):
            old, new = earlier.get(part, {}), self.record[part]
            changes += [name for name in {**new, **old} if old.get(name) != new.get(name)]
        return changes
