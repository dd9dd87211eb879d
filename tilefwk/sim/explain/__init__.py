"""Why a call takes the time that it does: a profile set beside the remarks of the passes, as text or as a page."""
