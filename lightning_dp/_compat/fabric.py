"""Fabric's private wrappers. A plain torch loop also comes through here, so Lightning is never imported."""

import sys
from typing import Any


def users_loader(loader: Any) -> Any:
    """The DataLoader behind what `Fabric.setup_dataloaders` returns. Any other comes back as it is."""
    wrappers = sys.modules.get("lightning.fabric.wrappers")
    return loader._dataloader if wrappers and isinstance(loader, wrappers._FabricDataLoader) else loader
