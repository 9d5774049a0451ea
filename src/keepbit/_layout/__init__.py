"""Pure integer work: strides in, a plan out. A plan holds nothing that changes from call to call."""
