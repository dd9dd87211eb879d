"""How an instruction is described, whatever the architecture."""
