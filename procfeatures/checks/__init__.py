"""`check`: finding what would spoil training."""
