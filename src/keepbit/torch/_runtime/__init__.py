"""From a checked call to a kernel: the two routes, autograd, and the bindings of the three back ends."""
