"""The back end for where no kernel can run: the shared formulas, in types that every device has."""
