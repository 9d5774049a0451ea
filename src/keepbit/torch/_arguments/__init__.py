"""Reading a call's arguments: tensors, masks, indices and seeds."""
