"""The operators behind the public functions. They take checked arguments, and know their derivatives."""
