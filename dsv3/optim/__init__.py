"""Master weights, their gradients, and the optimizer that updates them."""
