"""The private and undocumented names of transformers' models that we use. A test pins each one."""

from __future__ import annotations


def continues_positions(model_class: type) -> bool:
    """Whether `generate` counts on from the `position_ids` that it is given. Older versions repeat the last one."""
    return hasattr(model_class, "_prepare_position_ids_for_generation")
