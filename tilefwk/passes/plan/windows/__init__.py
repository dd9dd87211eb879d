"""The tiles of the stages that slide a window over an image."""
