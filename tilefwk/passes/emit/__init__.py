"""From a planned schedule to a tile program. The emitters follow the plans, and choose no size."""
