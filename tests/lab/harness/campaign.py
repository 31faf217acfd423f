"""How much of a campaign to run. By default it is a small part."""

import os
import random


def rounds(usual: int) -> int:
    return int(os.environ.get("CAMPAIGN_ROUNDS") or usual)


def dice(name: str) -> random.Random:
    seed = os.environ.get("CAMPAIGN_SEED") or "1"
    print(f"CAMPAIGN_SEED={seed}")
    return random.Random(f"{seed} {name}")
