"""Values, gradients and lower bounds, in whitened coordinates. They know no solver."""
