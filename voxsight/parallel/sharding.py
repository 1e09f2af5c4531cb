"""An optimiser whose state is divided among the ranks, and whose checkpoints are a plain optimiser's."""

from typing import Any

from torch.distributed.optim import ZeroRedundancyOptimizer

from voxsight.parallel import ranks


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """DDP has averaged the gradients by the time it steps. Each rank owns whole tensors, as Muon needs."""

    def state_dict(self) -> dict[str, Any]:
        """All ranks must ask, and rank 0 gets it."""
        self.consolidate_state_dict()
        return super().state_dict() if ranks.is_main() else {}
