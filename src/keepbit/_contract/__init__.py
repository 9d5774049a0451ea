"""Every check and error message. Checks see shapes, type names and options, never data or strides."""
