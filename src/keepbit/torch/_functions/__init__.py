"""What users call: the operators, with their signatures and checks, and the modules and distributions."""
