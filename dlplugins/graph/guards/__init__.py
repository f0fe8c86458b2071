"""Guards: the conditions under which a trace stays right, learnt from the code that ran in it."""
