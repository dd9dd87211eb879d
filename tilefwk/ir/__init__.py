"""The graph IR and the tile IR: data, tables, verifiers and text form."""
