"""The loop nests of the stages that slide a window over an image."""
